"""What is measured: each peer takes live variables to files, and back."""

from __future__ import annotations

import concurrent.futures
import os
import pathlib
import shutil
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce


def fsync_tree(folder: pathlib.Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Peer:
    """Keeps one checkpoint, so every save after the first also deletes one."""

    def __init__(
        self,
        variables: Sequence[Any],
        folder: pathlib.Path,
        *,
        fsync: bool = False,
        background: bool = False,
        objects: Any = None,
    ) -> None:
        self.variables, self.folder = variables, folder
        self.objects = objects or {"variables": list(variables)}
        self.fsync, self.background = fsync, background
        self.count = 0
        folder.mkdir(parents=True, exist_ok=True)
        self.start()

    def start(self) -> None:
        pass

    def save(self) -> None:
        self.count += 1
        self.write()
        if self.fsync:
            fsync_tree(self.folder)

    def write(self) -> None:
        raise NotImplementedError

    def wait(self) -> None:
        pass

    def restore(self) -> None:
        raise NotImplementedError

    def arrays(self) -> dict[str, Any]:
        return {
            f"v{n}": np.asarray(tf.convert_to_tensor(v)._numpy())
            for n, v in enumerate(self.variables)
        }

    def assign(self, arrays: dict[str, Any]) -> None:
        for n, variable in enumerate(self.variables):
            variable.assign(arrays[f"v{n}"])


class StockCheckpoint(Peer):
    package: Any = tf.train
    options: dict[str, bool] = {}

    def start(self) -> None:
        self.checkpoint = self.package.Checkpoint(**self.objects)
        self.manager = self.package.CheckpointManager(
            self.checkpoint, str(self.folder), 1, **self.options
        )

    def write(self) -> None:
        self.manager.save(options=tf.train.CheckpointOptions(enable_async=self.background))

    def wait(self) -> None:
        self.manager.sync()

    def restore(self) -> None:
        self.checkpoint.restore(self.manager.latest_checkpoint)


class OurCheckpoint(StockCheckpoint):
    package = tce


class OurFiniteCheckpoint(OurCheckpoint):
    options = {"require_finite": True}


class OurIncrementalCheckpoint(OurCheckpoint):
    options = {"incremental": True}


class OurLimitedCheckpoint(OurCheckpoint):
    def restore(self) -> None:
        self.checkpoint.restore(self.manager.latest_checkpoint, memory_limit=64 << 20)


class StockSaver(Peer):
    cls: Any = tf.compat.v1.train.Saver

    def start(self) -> None:
        self.saver = self.cls({f"v{n}": v for n, v in enumerate(self.variables)}, max_to_keep=1)
        self.path = tf.train.latest_checkpoint(str(self.folder))

    def write(self) -> None:
        self.path = self.saver.save(None, str(self.folder / "m"), self.count)

    def restore(self) -> None:
        self.saver.restore(None, self.path)


class OurSaver(StockSaver):
    cls = tce.Saver


class Safetensors(Peer):
    def write(self) -> None:
        import safetensors.numpy

        safetensors.numpy.save_file(self.arrays(), self.folder / str(self.count))
        (self.folder / str(self.count - 1)).unlink(missing_ok=True)

    def restore(self) -> None:
        import safetensors.numpy

        self.assign(safetensors.numpy.load_file(self.folder / str(self.count)))


class Orbax(Peer):
    def start(self) -> None:
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=self.background
        )
        self.manager, self.args = ocp.CheckpointManager(self.folder, options=options), ocp.args

    def write(self) -> None:
        self.manager.save(self.count, args=self.args.StandardSave(self.arrays()))

    def wait(self) -> None:
        self.manager.wait_until_finished()

    def restore(self) -> None:
        self.assign(self.manager.restore(self.count, args=self.args.StandardRestore(self.arrays())))


class Floor(Peer):
    """A plain write and fsync of the same bytes, on all cores."""

    def write(self) -> None:
        arrays, cores = list(self.arrays().values()), len(os.sched_getaffinity(0))
        target = self.folder / str(self.count)
        target.mkdir()

        def write_part(part: int) -> None:
            with open(target / str(part), "wb") as file:
                for array in arrays[part::cores]:
                    file.write(array.data)
                file.flush()
                os.fsync(file.fileno())

        with concurrent.futures.ThreadPoolExecutor(cores) as pool:
            list(pool.map(write_part, range(cores)))
        shutil.rmtree(self.folder / str(self.count - 1), ignore_errors=True)


# By label: the class, and its options.
PEERS: dict[str, tuple[type[Peer], dict[str, bool]]] = {
    "our Checkpoint": (OurCheckpoint, {}),
    "our Checkpoint, background": (OurCheckpoint, {"background": True}),
    "our Checkpoint, require_finite": (OurFiniteCheckpoint, {}),
    "our Checkpoint, incremental": (OurIncrementalCheckpoint, {}),
    "our Checkpoint, memory_limit": (OurLimitedCheckpoint, {}),
    "our Saver": (OurSaver, {}),
    "stock Checkpoint": (StockCheckpoint, {}),
    "stock Checkpoint + fsync": (StockCheckpoint, {"fsync": True}),
    "stock Checkpoint, background": (StockCheckpoint, {"background": True}),
    "stock Saver": (StockSaver, {}),
    "stock Saver + fsync": (StockSaver, {"fsync": True}),
    "safetensors": (Safetensors, {}),
    "safetensors + fsync": (Safetensors, {"fsync": True}),
    "Orbax": (Orbax, {}),
    "Orbax + fsync": (Orbax, {"fsync": True}),
    "Orbax, background": (Orbax, {"background": True}),
    "floor": (Floor, {}),
}


def make(label: str, variables: Sequence[Any], folder: pathlib.Path, objects: Any = None) -> Peer:
    cls, options = PEERS[label]
    return cls(variables, folder / str(list(PEERS).index(label)), objects=objects, **options)
