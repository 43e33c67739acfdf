"""Runs every measurement, and prints the tables of docs/performance.md.

    python -m benchmarks.run [--directory DIR] [--chart FILE]

It needs Linux, about 20 GiB of memory, 25 GiB of disk and half an hour.
"""

from __future__ import annotations

import argparse
import collections
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from statistics import median, quantiles

Samples = dict[str, list[float]]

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
    command = [sys.executable, "-m", "benchmarks.measures", name, directory, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def spread(times: Sequence[float] | None) -> str:
    """The median, and the quartiles."""
    if not times:
        return "-"
    low, middle, high = quantiles(times, method="inclusive") if len(times) > 1 else [*times] * 3
    return f"{middle:,.0f} ({low:,.0f} to {high:,.0f})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |", flush=True)


def ratio(what: str, samples: Samples, ours: str, peer: str, target: float) -> list[str]:
    faster = median(samples[peer]) / median(samples[ours])
    return [
        what,
        peer.split("/")[1],
        f"{faster:.2f}x",
        f"{target:.2f}x",
        "yes" if faster >= target else "**no**",
    ]


def targets(large: Samples, many: Samples) -> None:
    save, blocked, restore = (
        "save/our Checkpoint",
        "save/our Checkpoint, background",
        "restore/our Checkpoint",
    )
    stock_save, stock_restore = "save/stock Checkpoint", "restore/stock Checkpoint"
    table(
        ["Work", "Against", "Faster by", "Target", "Met"],
        [
            ratio("512 MiB: durable save", large, save, stock_save + " + fsync", 1.5),
            ratio("512 MiB: durable save", large, save, stock_save, 1),
            ratio("512 MiB: Checkpoint restore", large, restore, stock_restore, 1.6),
            ratio("512 MiB: Saver restore", large, "restore/our Saver", "restore/stock Saver", 1.6),
            ratio("512 MiB: blocked by a background save", large, blocked, stock_save, 1 / 0.03),
            ratio(
                "512 MiB: default Saver save",
                large,
                "save/our Saver",
                "save/stock Saver + fsync",
                1 / 1.05,
            ),
            ratio("5,000 variables: repeated save", many, save, stock_save, 5),
            ratio("5,000 variables: first save", many, "first " + save, "first " + stock_save, 1),
            ratio(
                "5,000 variables: first restore",
                many,
                "first " + restore,
                "first " + stock_restore,
                3,
            ),
            ratio("5,000 variables: blocked by a background save", many, blocked, stock_save, 8),
            ratio("5,000 variables: Saver save", many, "save/our Saver", "save/stock Saver", 3),
            ratio(
                "5,000 variables: Saver restore",
                many,
                "restore/our Saver",
                "restore/stock Saver",
                2,
            ),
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


def scaling(folder: str) -> None:
    rows = []
    for title, state, label in [  # One by one: two checkpoints of 5 GiB crowd the page cache.
        ("5 GiB", "large x10", "our Checkpoint"),
        ("5 GiB", "large x10", "floor"),
        ("50,000 variables", "many x10", "our Checkpoint"),
    ]:
        samples = measure(folder, "scaled", state, 5, label)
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


def main(folder: str, chart_path: str | None) -> None:
    labels = [*OURS, *STOCK, *OTHERS]
    large = measure(folder, "repeated", "large", 15, *labels)
    many = collections.defaultdict(
        list, measure(folder, "repeated", "many", 11, *OURS, *STOCK, *OTHERS[:2], "floor")
    )
    many.update(measure(folder, "repeated", "many", 1, *OTHERS[2:5]))  # Orbax takes long here.
    for _ in range(3):
        for action in ("save", "restore"):
            for label in ("our Checkpoint", "stock Checkpoint"):
                for key, times in measure(folder, "first", "many", label, action).items():
                    many[key] += times
        shutil.rmtree(folder)
    targets(large, many)
    table(
        ["ms", "512 MiB: save", "restore", "5,000 variables: save", "restore"],
        [
            [
                label,
                *(
                    spread(samples.get(f"{action}/{label}"))
                    for samples in (large, many)
                    for action in ("save", "restore")
                ),
            ]
            for label in labels
        ],
    )
    if chart_path:
        chart(chart_path, {"512 MiB in 64 variables": large, "5,000 variables of 1 KiB": many})

    peers = [
        OURS[1],
        OURS[0],
        *STOCK[:3],
        "safetensors",
        "safetensors + fsync",
        "Orbax, background",
    ]
    training = measure(folder, "training", 7, *peers)
    title = f"Transformer, {training.pop('parameters')[0] / 1e6:.1f}M parameters"
    table(
        [title, "ms added by a checkpoint"],
        [[k, spread(v) if v else "fails"] for k, v in training.items()],
    )

    actions = ("foreground save", "background save", "restore")
    rows = [
        [f"Extra peak: {a}", f"{measure(folder, 'memory', a)[a][0]:.0f}% of the state"]
        for a in actions
    ]
    before, after = measure(folder, "growth")["levels"]
    table(["Memory", "Measured"], [*rows, ["Growth over 1,000 saves", f"{after - before:.1f} MiB"]])
    scaling(folder)
    table(
        ["Reading a snapshot", "ms"],
        [[k, spread(v)] for k, v in measure(folder, "snapshot", 5).items()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default=".", help="a folder on the disk to measure")
    parser.add_argument("--chart", help="where to write an SVG chart")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.directory) as temporary:
        main(os.path.abspath(f"{temporary}/run"), options.chart)  # Orbax takes no relative path.
