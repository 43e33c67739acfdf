"""Kills real saving processes, and checks what they leave.

    python -m tests.killing every DIR      stops a save at each of its file operations
    python -m tests.killing random DIR N   sends SIGKILL at N random moments
    python -m tests.killing power DIR N    simulates N power cuts, which takes root

Each process is forked from this one, which has imported TensorFlow and never run it.
"""

import contextlib
import errno
import functools
import gc
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time
import traceback

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tf_ckpt_ext._src.storage import files, layout, locks, writing

OPERATIONS = [
    *((os, name) for name in ("fsync", "link", "replace", "remove", "rmdir")),
    *((tf.io.gfile, name) for name in ("makedirs", "rename", "copy", "remove", "rmtree")),
    *((tf.raw_ops, name) for name in ("SaveV2", "MergeV2Checkpoints")),
    (tf.io.gfile.GFile, "write"),
]
FINISHED, INTERRUPTED = 10, 11


def start(work, *arguments):
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(work(*arguments) or 0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return pid


def wait(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code != 1, "A child process failed."
    return code


class Program:
    """Saves two variables that always hold one number, in two shards."""

    def __init__(self, kind, directory, size=1000):
        writing._SHARD_BYTES = 2 * size
        self.kind, self.directory = kind, directory
        self.variables = {name: tf.Variable(tf.zeros([size])) for name in "ab"}
        if kind != "overwrite":
            checkpoint, links = tce.Checkpoint(**self.variables), kind == "incremental"
            checkpoint.frozen = tf.Variable(tf.ones([2000]))
            self.manager = tce.CheckpointManager(checkpoint, directory, 1, incremental=links)
        else:
            self.saver = tce.Saver(self.variables, sharded=True, max_to_keep=1, adopt_existing=True)

    def save(self, number):
        for variable in self.variables.values():
            variable.assign(tf.fill(variable.shape, float(number)))
        if self.kind != "overwrite":
            self.manager.save(number)
        else:
            self.saver.save(None, os.path.join(self.directory, "ckpt"))

    def restore(self):
        """The number that was saved last, or 0 if none was."""
        if self.kind != "overwrite":
            self.manager.restore_or_initialize()
        elif tce.latest_checkpoint(self.directory):
            self.saver.restore(None, os.path.join(self.directory, "ckpt"))
        (number,) = np.unique([variable.numpy() for variable in self.variables.values()])
        return int(number)

    def check(self, allowed):
        """One of `allowed` is whole, for stock too, and the next save leaves nothing else."""
        before = sorted(os.walk(self.directory))
        number = self.restore()
        assert number in allowed, (number, allowed)
        assert not number or tce.verify(self.directory).ok, str(tce.verify(self.directory))
        assert sorted(os.walk(self.directory)) == before, "Reading wrote."
        if min(allowed):
            reader = tf.train.load_checkpoint(self.directory)
            keys = [key for key in reader.get_variable_to_shape_map() if key[0] in "ab"]
            assert len(np.unique([reader.get_tensor(key) for key in keys])) == 1
        self.save(number + 1)
        kept = layout.paths(tce.latest_checkpoint(self.directory))
        assert len(os.listdir(self.directory)) == len(kept) + 1, os.listdir(self.directory)
        return number + 1


def without_posix():
    files.fcntl = locks.fcntl = None
    del os.link


def interrupted_save(kind, earlier, posix, fault, directory, nth):
    if not posix:
        without_posix()
    program = Program(kind, directory)
    for number in range(earlier):
        program.save(number + 1)
    count = inject(nth, fault)
    with contextlib.suppress(OSError, tf.errors.OpError):
        program.save(earlier + 1)
    return FINISHED if next(count) <= nth else INTERRUPTED


def inject(nth, fault):
    """Makes a file operation fail. Returns the counter of operations."""
    count = itertools.count()

    def faulty(operation):
        def run(*args, **kwargs):
            if "ram://" not in str(args) and next(count) == nth:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, "No space left on device")
            return operation(*args, **kwargs)

        return run

    for owner, name in OPERATIONS:
        if hasattr(owner, name):
            setattr(owner, name, faulty(getattr(owner, name)))
    return count


def rollback_manager(directory):
    return tce.CheckpointManager(tce.Checkpoint(v=tf.Variable(0)), directory, 9)


def interrupted_rollback(directory, nth):
    manager = rollback_manager(directory)
    for number in (1, 2, 3):
        manager.checkpoint.v.assign(number), manager.save()
    count = inject(nth, "kill")
    manager.rollback(manager.checkpoints[0])
    return FINISHED if next(count) <= nth else INTERRUPTED


def check_rollback(directory, allowed):
    manager = rollback_manager(directory)
    manager.restore_or_initialize()
    number = int(manager.checkpoint.v)
    assert number in allowed, (number, allowed)
    manager.save()
    names = [name[5:-6] for name in sorted(os.listdir(directory)) if name.endswith(".index")]
    expected = ["1", "2", "2.rolled-back", "3.rolled-back"] if number == 1 else list("1234")
    assert names == expected and tce.verify(directory).ok, names


def check(kind, directory, allowed, size=1000):
    Program(kind, directory, size).check(allowed)


def stop_everywhere(directory, interrupted):
    """Returns the folders of saves that were stopped at each operation. The last one finished."""
    shutil.rmtree(directory, ignore_errors=True)
    folders = []
    for nth in itertools.count():
        folders.append(os.path.join(directory, str(nth)))
        if wait(start(interrupted, folders[-1], nth)) == FINISHED:
            return folders


def check_saves(kind, folders, earlier, posix):
    if not posix:
        without_posix()
    for folder in folders[:-1]:
        check(kind, folder, {earlier, earlier + 1})
    check(kind, folders[-1], {earlier + 1})


def check_rollbacks(folders):
    for folder in folders[:-1]:
        check_rollback(folder, {1, 3})
    check_rollback(folders[-1], {1})


def at_every_operation(directory):
    cases = [
        ("overwrite", 1, True, "kill"),
        ("overwrite", 1, False, "kill"),
        ("overwrite", 1, True, "full disk"),
        ("manager", 1, True, "kill"),
        ("manager", 0, True, "kill"),
        ("incremental", 2, True, "kill"),
    ]
    for kind, earlier, posix, fault in cases:
        save = functools.partial(interrupted_save, kind, earlier, posix, fault)
        folders = stop_everywhere(directory, save)
        wait(start(check_saves, kind, folders, earlier, posix))
        operations = len(folders) - 1
        assert operations > 15
        print(f"{kind}, {fault}: survived at each of {operations} operations")
    folders = stop_everywhere(directory, interrupted_rollback)
    wait(start(check_rollbacks, folders))
    print(f"rollback, kill: survived at each of {len(folders) - 1} operations")


def keep_saving(kind, directory, reports):
    """Checks what the last kill left, then saves until the next one."""
    known = int(os.pread(reports, 12, 0) or 0)
    program = Program(kind, directory, size=200_000)
    for number in itertools.count(program.check({known, known + 1})):
        os.pwrite(reports, b"%12d" % number, 0)
        program.save(number + 1)


def at_random(directory, kills):
    rng = random.Random(0)
    for kind in ("overwrite", "manager"):
        shutil.rmtree(directory, ignore_errors=True)
        os.makedirs(directory)
        reports = os.open(directory + ".saved", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        for _ in range(kills // 2 + 1):  # The last run only checks.
            known = os.pread(reports, 12, 0)
            pid = start(keep_saving, kind, directory, reports)
            while os.pread(reports, 12, 0) == known:
                assert os.waitpid(pid, os.WNOHANG) == (0, 0), "A checkpoint was lost."
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.05))
            os.kill(pid, signal.SIGKILL)
            wait(pid)
        os.remove(directory + ".saved")
    shutil.rmtree(directory)
    print(f"{kills} kills, none lost")


@contextlib.contextmanager
def mounted(image, folder):
    os.makedirs(folder, exist_ok=True)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True, capture_output=True)
    try:
        yield os.path.join(folder, "run")
    finally:
        subprocess.run(["umount", folder], check=True)


def power_cuts(directory, cuts):
    """Copies a disk image under a writer that stands still: the copy lacks the page cache."""
    rng, image, copy = random.Random(0), f"{directory}/image", f"{directory}/copy"
    os.makedirs(directory, exist_ok=True)
    for number in range(cuts):
        kind = ("overwrite", "manager", "incremental")[number % 3]
        with contextlib.ExitStack() as stack:
            try:
                subprocess.run(["mkfs.ext4", "-qF", image, "64M"], check=True, capture_output=True)
                run = stack.enter_context(mounted(image, f"{directory}/live"))
            except (OSError, subprocess.CalledProcessError):
                return print("No power cuts: a disk image cannot be mounted here.")
            reports = os.open(f"{directory}/saved", os.O_RDWR | os.O_CREAT | os.O_TRUNC)
            pid = start(keep_saving, kind, run, reports)
            while int(os.pread(reports, 12, 0) or 0) < 3:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.1))
            os.kill(pid, signal.SIGSTOP), os.waitpid(pid, os.WUNTRACED)
            known = int(os.pread(reports, 12, 0))
            shutil.copyfile(image, copy)
            os.kill(pid, signal.SIGKILL), wait(pid), os.close(reports)
        with mounted(copy, f"{directory}/after") as run:
            wait(start(check, kind, run, {known, known + 1}, 200_000))
    shutil.rmtree(directory)
    print(f"{cuts} power cuts, none lost")


if __name__ == "__main__":
    assert tce.Saver  # Imports the rest of the package here, and not in each child.
    gc.freeze()
    if sys.argv[1] == "every":
        at_every_operation(sys.argv[2])
    elif sys.argv[1] == "power":
        power_cuts(sys.argv[2], int(sys.argv[3]))
    else:
        at_random(sys.argv[2], int(sys.argv[3]))
