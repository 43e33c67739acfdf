"""Background saves under forks, Ctrl-C and exit."""

import gc
import multiprocessing
import os
import threading
import unittest
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src.runtime import garbage
from tf_ckpt_ext._src.storage import locks

FORKS = """
    import fcntl, multiprocessing, os, threading, time
    fork, folder = multiprocessing.get_context("fork"), sys.argv[1]

    def manager():
        return tce.CheckpointManager(tce.Checkpoint(v=tf.Variable(1)), folder, 9, async_save=True)

    def child(work, *arguments):
        process = fork.Process(target=work, args=arguments, daemon=True)
        process.start()
        return process

    def ended(process):
        process.join(30)
        return process.exitcode

    def failing_save():
        tf.raw_ops.SaveV2 = None
        manager().save()

    print("a failed save:", ended(child(failing_save)))
    saving = manager()
    saving.save(), saving.sync()
    with saving.save_on_preemption():
        worker = child(time.sleep, 99)
        time.sleep(0.5), worker.terminate()
        print("a terminated worker:", ended(worker))
    other_writer = os.open(folder, os.O_RDONLY)
    fcntl.flock(other_writer, fcntl.LOCK_EX)
    saving.save(), time.sleep(0.5)
    reader = child(lambda: (saving.latest_checkpoint, tce.latest_checkpoint(folder)))
    print("a reader:", ended(reader))
    child(time.sleep, 99)
    fcntl.flock(other_writer, fcntl.LOCK_UN)
    saving.sync()
    fcntl.flock(other_writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
"""
EXIT = """
import atexit, sys
log = open(sys.argv[1] + "/log", "w")
atexit.register(log.write, "from a handler")
import tensorflow as tf, tf_ckpt_ext as tce
tf.raw_ops.SaveV2 = None
tce.CheckpointManager(tce.Checkpoint(v=tf.Variable(1)), sys.argv[1], 1, async_save=True).save()
"""


class ProcessesTest(util.TestCase):
    @unittest.skipUnless("fork" in multiprocessing.get_all_start_methods(), "It forks.")
    def test_forked_children(self):
        expected = "a failed save: 1\na terminated worker: -15\na reader: 0\n"
        self.assertEqual(util.script(FORKS, self.dir).stdout, expected)

    def test_a_failed_save_lets_exit_handlers_run(self):
        self.assertIn("FAILED", util.python("-c", EXIT, self.dir, code=1).stderr)
        self.assertEqual((self.dir / "log").read_text(), "from a handler")

    @util.parameterized.product(has_started=[False, True], is_in_a_lock=[False, True])
    def test_ctrl_c_while_the_thread_starts(self, has_started, is_in_a_lock):
        start = threading.Thread.start

        def interrupted(thread):
            if has_started:
                start(thread)
            if thread.name == "tf-ckpt-save":
                with (lock := threading.Lock()):
                    if is_in_a_lock:  # As the condition on which `start` waits does.
                        lock.release()
                    raise KeyboardInterrupt

        manager = tce.CheckpointManager(
            tce.Checkpoint(v=tf.Variable(1)), self.dir, 1, async_save=True
        )
        with mock.patch.object(threading.Thread, "start", interrupted):
            self.assertRaises(KeyboardInterrupt, manager.save)
        manager.sync()
        self.assertIn("ckpt-1.index", self.names())
        self.assertEqual(manager.restore_or_initialize(), f"{self.prefix}-1")

    def test_a_thread_leaves_the_garbage_collector_alone(self):
        self.addCleanup(gc.enable)
        thread = threading.Thread(target=garbage.paused()(gc.disable))
        thread.start(), thread.join()
        self.assertFalse(gc.isenabled())

    @unittest.skipUnless(os.name == "posix", "It needs file locks.")
    def test_a_lock_is_held_only_inside_its_block(self):
        with (
            locks.directory_lock(str(self.dir)),
            locks.file_lock(str(self.dir), wait=False) as taken,
        ):
            self.assertFalse(taken)
        with locks.file_lock(str(self.dir), wait=False) as taken:
            self.assertTrue(taken)


if __name__ == "__main__":
    tf.test.main()
