"""Kills real saving processes, and checks what they leave.

    python -m tests.killing every DIR      stops a save at each of its file operations
    python -m tests.killing random DIR N   sends SIGKILL at N random moments

Each process is forked from this one, which has imported TensorFlow and never run it.
"""

import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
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
        if kind == "manager":
            self.manager = tce.CheckpointManager(tce.Checkpoint(**self.variables), directory, 1)
        else:
            self.saver = tce.Saver(self.variables, sharded=True, max_to_keep=1, adopt_existing=True)

    def save(self, number):
        for variable in self.variables.values():
            variable.assign(tf.fill(variable.shape, float(number)))
        if self.kind == "manager":
            self.manager.save(number)
        else:
            self.saver.save(None, os.path.join(self.directory, "ckpt"))

    def restore(self):
        """The number that was saved last, or 0 if none was."""
        if self.kind == "manager":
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


def interrupted_save(kind, directory, earlier, posix, nth, fault):
    if not posix:
        without_posix()
    program, count = Program(kind, directory), itertools.count()
    if earlier:
        program.save(1)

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
    with contextlib.suppress(OSError, tf.errors.OpError):
        program.save(earlier + 1)
    return FINISHED if next(count) <= nth else INTERRUPTED


def check(kind, directory, allowed, posix=True):
    if not posix:
        without_posix()
    Program(kind, directory).check(allowed)


def at_every_operation(directory):
    cases = [
        ("overwrite", 1, True, "kill"),
        ("overwrite", 1, False, "kill"),
        ("overwrite", 1, True, "full disk"),
        ("manager", 1, True, "kill"),
        ("manager", 0, True, "kill"),
    ]
    for kind, earlier, posix, fault in cases:
        for nth in itertools.count():
            shutil.rmtree(directory, ignore_errors=True)
            code = wait(start(interrupted_save, kind, directory, earlier, posix, nth, fault))
            allowed = {earlier + 1} if code == FINISHED else {earlier, earlier + 1}
            wait(start(check, kind, directory, allowed, posix))
            if code == FINISHED:
                break
        assert nth > 15
        print(f"{kind}, {fault}: survived at each of {nth} operations")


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


if __name__ == "__main__":
    if sys.argv[1] == "every":
        at_every_operation(sys.argv[2])
    else:
        at_random(sys.argv[2], int(sys.argv[3]))
