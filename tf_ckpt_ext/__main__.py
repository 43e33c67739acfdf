"""The tf-ckpt command: its arguments. TensorFlow is imported only once they are sound."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def _signal(text: str) -> str:
    """Its full name. Windows has no SIGKILL, and is refused later with a reason."""
    names = {str(int(number)): number.name for number in signal.Signals}
    name = names.get(text, "SIG" + text.upper().removeprefix("SIG"))
    if name not in ("SIGKILL", *names.values()):
        raise argparse.ArgumentTypeError(f"not a signal: {text}")
    return name


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="tf-ckpt",
        description="Looks into TensorFlow checkpoints, without changing them or running a stored "
        "graph, and tests that a script resumes.",
        epilog="A PATH is a prefix, any file of a checkpoint, a state file, a directory or a "
        "SavedModel. Exits with 0 for good, 1 for damaged or different, and 2 for misuse.",
    )
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *paths: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        for path in paths:
            sub.add_argument(path.lower(), metavar=path)
        sub.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return sub

    command("ls", "list a directory's checkpoints", "DIR")
    show = command("show", "list a checkpoint's tensors, or describe a dataset snapshot", "PATH")
    show.add_argument(
        "--filter", type=_pattern, default="", metavar="REGEX", help="only names that match"
    )
    show.add_argument("--stats", action="store_true", help="add min, max, mean and the NaN count")
    show.add_argument("--tensor", metavar="NAME", help="print this tensor's values")
    command("verify", "check every checksum of a checkpoint, a directory or a snapshot", "PATH")
    command("diff", "compare two checkpoints' keys, shapes and values", "A", "B")
    rehearse = command("rehearse", "test that a training script resumes exactly after a kill")
    rehearse.add_argument("--keep", action="store_true", help="keep the runs' directories and logs")
    rehearse.add_argument(
        "--signal",
        type=_signal,
        default="KILL",
        metavar="NAME",
        help="stop the script with this signal, such as TERM, and report the work that is lost",
    )
    rehearse.add_argument(
        "words", nargs="+", metavar="-- COMMAND", help="with {dir} for its checkpoint directory"
    )
    rehearse.set_defaults(environment=dict(os.environ))  # Before we or TensorFlow change it.
    return top


@contextlib.contextmanager
def _quiet_commands() -> Iterator[ModuleType]:
    """Imports the commands. No setting silences all of TensorFlow, so it loses stderr instead."""
    real = sys.stderr
    real.flush()
    kept = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    with kept, open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 2)
        try:
            from tf_ckpt_ext._src.cli import commands

            commands.take_over_warnings()
            sys.stderr = kept
            yield commands
        finally:
            sys.stderr = real
            os.dup2(kept.fileno(), 2)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")  # Leave the GPU to the training run.
    if arguments.command == "rehearse" and os.name == "posix":
        # The script is in a session of its own, so we must stop it.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
    try:
        with _quiet_commands() as commands:
            code = commands.run(arguments)
            sys.stdout.flush()
            return code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `tf-ckpt show | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


if __name__ == "__main__":
    sys.exit(main())
