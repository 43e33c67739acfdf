"""Runs every measurement, and prints the tables of docs/performance.md.

    python -m benchmarks.run [--directory DIR] [--chart FILE] [--rounds N] [SECTION ...]

It needs Linux, about 20 GiB of memory, 25 GiB of disk and about an hour.
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from statistics import median, quantiles

Samples = dict[str, list[float]]
_PROCESSES = 3  # For what varies from one process to the next.

OURS = ["our Checkpoint", "our Checkpoint, background", "our Saver"]
STOCK = [
    "stock Checkpoint",
    "stock Checkpoint + fsync",
    "stock Checkpoint, background",
    "stock Saver",
    "stock Saver + fsync",
]
OTHERS = [
    "safetensors",
    "safetensors + fsync",
    "Orbax",
    "Orbax + fsync",
    "Orbax, background",
    "floor",
]


def measure(directory: str, name: str, *arguments: object) -> Samples:
    print("measuring", name, *arguments, file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "benchmarks.measure", name, directory, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def spread(times: Sequence[float] | None) -> str:
    """The median, and the quartiles."""
    if not times:
        return "-"
    low, middle, high = quantiles(times, method="inclusive") if len(times) > 1 else [*times] * 3
    digits = int(middle < 50)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)


def comparison(title: str, rows: Sequence[tuple[str, list[float], str, list[float]]]) -> None:
    table(
        [title, "ms", "Against", "ms", "Ratio of times"],
        [
            [work, spread(ours), peer, spread(theirs), f"{median(ours) / median(theirs):.2f}"]
            for work, ours, peer, theirs in rows
        ],
    )


def chart(path: str, panels: dict[str, Samples]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(
        1, len(panels), figsize=(11, 4.2), sharey=True, layout="constrained"
    )
    labels = [*OURS, *STOCK, *OTHERS][::-1]
    for axis, (title, samples) in zip(axes, panels.items(), strict=True):
        medians = [median(samples[f"save/{label}"]) for label in labels]
        bars = axis.barh(
            labels, medians, color=["#1f6feb" if label in OURS else "#afb8c1" for label in labels]
        )
        axis.bar_label(bars, [f"{value:,.0f}" for value in medians], padding=3)
        axis.set(
            title=title,
            xlabel="median ms until save returns (log scale)",
            xscale="log",
            xlim=(1, 4 * max(medians)),
        )
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def scale(folder: str, rounds: int) -> None:
    rows = []
    for title, state, label in [  # One by one: two checkpoints of 5 GiB crowd the page cache.
        ("5 GiB", "large x10", "our Checkpoint"),
        ("5 GiB", "large x10", "floor"),
        ("50,000 variables", "many x10", "our Checkpoint"),
    ]:
        samples = measure(folder, "scaled", state, min(rounds, 3), label)
        for action in ["save"] if label == "floor" else ["save", "restore"]:
            whole, tenth = samples[f"{action}/whole"], samples[f"{action}/tenth"]
            growth = f"{median(whole) / median(tenth):.1f}x"
            rows.append([f"{title}: {action}, {label}", spread(whole), growth])
    huge = measure(folder, "repeated", "huge", 1, "our Checkpoint")
    rows += [
        [f"One tensor of 2.15 GiB: {key.replace('/', ', ')}", spread(times), "-"]
        for key, times in huge.items()
    ]
    table(["Work", "ms", "Against a tenth of the size"], rows)


def all_peers(folder: str, rounds: int, chart_path: str | None = None) -> None:
    labels = [*OURS, *STOCK, *OTHERS]
    options = ["our Checkpoint, require_finite", "our Checkpoint, memory_limit"]
    large = measure(folder, "repeated", "large", rounds, *labels, *options)
    many = measure(
        folder, "repeated", "many", rounds, *OURS, options[0], *STOCK, *OTHERS[:2], "floor"
    )
    many.update(measure(folder, "repeated", "many", 1, *OTHERS[2:5]))  # Orbax takes long here.
    columns = [(samples, action) for samples in (large, many) for action in ("save", "restore")]
    table(
        ["ms", "512 MiB: save", "restore", "5,000 variables: save", "restore"],
        [[label, *(spread(s.get(f"{a}/{label}")) for s, a in columns)] for label in labels],
    )
    pairs = [
        ("save", OURS[0], STOCK[1]),
        ("save", OURS[0], "safetensors + fsync"),
        ("save", OURS[0], "floor"),
        ("save", OURS[1], STOCK[2]),
        ("save", OURS[2], STOCK[4]),
        ("save", options[0], OURS[0]),
        ("restore", OURS[0], STOCK[0]),
        ("restore", OURS[2], STOCK[3]),
        ("restore", options[1], OURS[0]),
    ]
    rows = []
    for action, ours, peer in pairs:
        ratios = [_ratio(s, f"{action}/{ours}", f"{action}/{peer}") for s in (large, many)]
        rows.append([f"{action}: {ours}", peer, *ratios])
    verify = [_ratio(samples, "verify", f"restore/{OURS[0]}") for samples in (large, many)]
    rows.append(["verify", "our Checkpoint's restore", *verify])
    table(["Ratio of times", "Against", "512 MiB", "5,000 variables"], rows)
    if chart_path:
        chart(chart_path, {"512 MiB in 64 variables": large, "5,000 variables of 1 KiB": many})


def _ratio(samples: Samples, ours: str, peer: str) -> str:
    return f"{median(samples[ours]) / median(samples[peer]):.2f}" if ours in samples else "-"


def restores(folder: str, rounds: int) -> None:
    pairs = [(OURS[0], STOCK[0]), (OURS[2], STOCK[3])]
    runs = [
        measure(folder, "repeated", "large", rounds, *sum(pairs, ())) for _ in range(_PROCESSES)
    ]
    table(
        ["512 MiB: ratio of restore times", "Against", "Process 1", "2", "3"],
        [[a, b, *(_ratio(run, f"restore/{a}", f"restore/{b}") for run in runs)] for a, b in pairs],
    )


def first_calls(folder: str, rounds: int) -> None:
    labels = [*OURS, STOCK[0], *STOCK[2:4], "safetensors", "Orbax"]
    samples: Samples = collections.defaultdict(list)
    for _, label in itertools.product(range(_PROCESSES), labels):
        for action in ["save"] if "background" in label else ["save", "restore"]:
            key = f"{action}/{label}"
            samples[key] += measure(folder, "first", "many", label, action)[key]
        shutil.rmtree(folder)
    table(
        ["5,000 variables: ms for the first call", "save", "restore"],
        [
            [label, *(spread(samples[f"{a}/{label}"]) for a in ("save", "restore"))]
            for label in labels
        ],
    )


def incremental(folder: str, rounds: int) -> None:
    rows, ours = [], "our Checkpoint, incremental"
    for changed in (3, 64):
        samples = measure(folder, "incremental", rounds, changed)
        times = [spread(samples[ours]), spread(samples[OURS[0]]), _ratio(samples, ours, OURS[0])]
        rows.append(
            [f"{changed} of 64", *times, _ratio(samples, f"bytes/{ours}", f"bytes/{OURS[0]}")]
        )
    table(["Variables changed", "Incremental, ms", "Full, ms", "Ratio of times", "Of bytes"], rows)


def training(folder: str, rounds: int) -> None:
    peers = [OURS[1], OURS[0], *STOCK[:3], *OTHERS[:2], "Orbax, background"]
    samples = measure(folder, "training", rounds, *peers)
    title = f"Transformer, {samples.pop('parameters')[0] / 1e6:.1f}M parameters"
    table(
        [title, "ms added by a checkpoint"],
        [[label, spread(times) if times else "fails"] for label, times in samples.items()],
    )


def small_steps(folder: str, rounds: int) -> None:
    works = [
        (f"An epoch of `tce.fit`: {title}", "`model.fit`", "epochs", kind, steps)
        for title, kind, steps in [
            ("a dataset, `steps_per_execution=20`", "dataset", 20),
            ("a dataset", "dataset", 1),
            ("arrays, `steps_per_execution=20`", "arrays", 20),
            ("arrays", "arrays", 1),
            ("a PyDataset that waits", "PyDataset", 1),
            ("a generator that waits", "generator", 1),
        ]
    ]
    works += [
        ("Iterating a ResumableDataset of 20,000 scalars", "the dataset", "iterating"),
        ("100 steps with noise in `tce.function`, 64 rows", "`tf.function`", "noisy_steps", 64),
        ("100 steps with noise in `tce.function`, 256 rows", "`tf.function`", "noisy_steps", 256),
        ("Saving and restoring a State of 20,000 transitions", "pickle", "replay_buffer"),
    ]
    rows = []
    for work, peer, name, *arguments in works:
        samples = measure(folder, name, rounds, *arguments)
        rows.append((work, samples["ours"], peer, samples["peer"]))
    comparison("Work", rows)


def pipelines(folder: str, rounds: int) -> None:
    kinds = {
        "table": "shuffled rows",
        "noisy_table": "rows with noise",
        "records": "endless TFRecords",
        "pictures": "augmented JPEG files",
    }
    works = [
        ("passes", "A pass", "the dataset", 2 * rounds),
        ("first_batch", "Set-up and the first batch", "the dataset", rounds),
        ("late_resume", "A late resume", "one pass", rounds),
    ]
    rows = []
    for (name, work, peer, count), (kind, title) in itertools.product(works, kinds.items()):
        samples = measure(folder, name, count, kind)
        rows.append((f"{work}: {title}", samples["ours"], peer, samples["peer"]))
    comparison("ResumableDataset", rows)
    peaks = [measure(folder, "setup_memory", label)["peak"][0] for label in ("ours", "peer")]
    table(
        ["Extra peak until the first batch", "ResumableDataset", "The dataset"],
        [["Of 512 MiB of arrays", *(f"{peak:.0f}%" for peak in peaks)]],
    )


def overheads(folder: str, rounds: int) -> None:
    rows = []
    for count, latency, work in [
        (40, 0, "40 variables"),
        (5000, 0, "5,000 variables"),
        (40, 0.2, "a slow directory"),
    ]:
        runs = measure(folder, "checking", rounds, count, latency)
        rows.append((f"`check_resume`, {work}", runs["with"], "no check", runs["without"]))
    passes = measure(folder, "digesting", rounds)
    rows.append(("The digest of arrays", passes["digest"], "an epoch on them", passes["epoch"]))
    for kind, work in [("variables", "5,000 variables"), ("words", "a model with a million words")]:
        saves = measure(folder, "recording", 3 * rounds, kind)
        rows.append((f"Saving {work}", saves["with"], "no record of identity", saves["without"]))
    reads = measure(folder, "snapshot", rounds)
    rows.append(("`load_dataset`", reads["ours"], "`Dataset.load`", reads["stock"]))
    comparison("Work", rows)


def memory(folder: str, rounds: int) -> None:
    actions = ("foreground save", "background save", "restore", "restore, memory_limit")
    rows = [
        [
            f"Extra peak: {action}",
            f"{measure(folder, 'memory', action)[action][0]:.0f}% of the state",
        ]
        for action in actions
    ]
    peak = measure(folder, "replay_memory")["peak"][0]
    rows.append(["Extra peak: saving a State of 100,000 transitions", f"{peak:.1f}x their 24 MB"])
    before, after = measure(folder, "growth")["levels"]
    table(["Memory", "Measured"], [*rows, ["Growth over 1,000 saves", f"{after - before:.1f} MiB"]])


def long_runs(folder: str, rounds: int) -> None:
    rows = []
    for form, late, early in [
        ("random_layer", "Resuming in epoch 50: a Keras random layer", "epoch 1"),
        ("function_of_the_epoch", "Resuming in epoch 50: `make(epoch)`", "epoch 1"),
        ("function_of_the_start", "Resuming at 1,000,000: `make(epoch, start)`", "position 100"),
    ]:
        samples = measure(folder, "resuming", 2 * rounds, form)
        rows.append((late, samples["late"], early, samples["early"]))
    samples = measure(folder, "directories", rounds)
    for name, work in [("open", "Opening a manager with `best_metric` on"), ("ls", "`ls` of")]:
        many, few = samples[f"{name}/10000"], samples[f"{name}/1000"]
        rows.append((f"{work} 10,000 checkpoints", many, "1,000", few))
    comparison("Work", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".", help="a folder on the disk to measure")
    parser.add_argument("--chart", help="where to write an SVG chart")
    parser.add_argument("--rounds", type=int, default=5, help="more give steadier figures")
    parser.add_argument("sections", nargs="*", help="by default, all")
    options = parser.parse_args()
    others = [restores, first_calls, incremental, training, small_steps, overheads, memory]
    others += [pipelines, long_runs, scale]
    sections: dict[str, Callable[[str, int], None]] = {
        "all_peers": functools.partial(all_peers, chart_path=options.chart),
        **{section.__name__: section for section in others},
    }
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.directory) as temporary:
        for name in options.sections or sections:
            # Orbax takes no relative path.
            sections[name](os.path.abspath(f"{temporary}/run"), options.rounds)
