"""What a ResumableDataset says of its pipeline, as soon as it sees that."""

from __future__ import annotations

from tf_ckpt_ext._src.data.source import Source

GLOBAL_GENERATOR = (
    "This ResumableDataset's pipeline draws from Python's or NumPy's global generator, so it "
    "resumes exactly only if that is seeded, and nothing else draws from or restores it. Draw "
    "with tf.random instead, or give the pipeline a seeded generator of its own."
)
_USER_NAMES = {"directed_interleave": "sample_from_datasets"}


def for_source(source: Source, is_function: bool, wants_state: bool) -> str | None:
    """Returns a warning if a restore would not be exact, or would read more than one pass."""
    state_would_help = source.can_resume_from_state
    if reasons := source.inexact_reasons(state_would_help and not wants_state):
        return f"This ResumableDataset cannot resume exactly. {'. '.join(reasons)}."
    if wants_state and state_would_help:
        return None
    cause = _why_slow(source, is_function)
    if cause is None:
        return None
    remedy = "pass a function that returns one finite epoch: ResumableDataset(lambda epoch: ...)"
    if state_would_help:
        # Spelled out, since tce.fit makes the ResumableDataset for a plain dataset.
        remedy = (
            'use tce.ResumableDataset(dataset, mode="state"), which stores the rows in its '
            "buffers with each checkpoint"
        )
    return (
        f"A restore of this ResumableDataset will replay its data {cause}. That takes longer the "
        f"further the run has got. To avoid it, {remedy}."
    )


def _why_slow(source: Source, is_function: bool) -> str | None:
    if source.plan is None and not is_function:
        moves_on = source.traits.reshuffles or source.traits.has_side_effects or source.is_endless
        if not moves_on:
            return None
        return f"from epoch 0, since {source.obstacle}"
    if source.traits.has_side_effects and not is_function:
        return "from epoch 0, since its Python code may keep state of its own"
    if stage := source.stage_behind_repeat():
        return f"from the first pass, since {_USER_NAMES.get(stage, stage)} comes after repeat"
    return None
