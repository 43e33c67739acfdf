"""tf-ckpt rehearse, on real scripts."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import time
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

TRAINER = """
import os, sys, time
import tensorflow as tf

directory, fault = sys.argv[1:]
assert os.environ.get("CUDA_VISIBLE_DEVICES") != "-1"
step, total, steady = tf.Variable(0), tf.Variable(0.0), tf.Variable(tf.random.normal([]))
iterator = iter(tf.data.Dataset.range(99).shuffle(9, seed=1).prefetch(4))
checkpoint = tf.train.Checkpoint(step=step, total=total, steady=steady, iterator=iterator)
manager = tf.train.CheckpointManager(checkpoint, directory + "/inner", 2)
if fault != "starts over":
    manager.restore_or_initialize()
counter = 0
while step < 9:
    counter += 1
    noise = {"does not resume": counter, "not deterministic": os.getpid()}.get(fault, 0)
    total.assign_add(float(next(iterator)) + noise), step.assign_add(1)
    manager.save()
    time.sleep(0.15)
"""
PREEMPTED = """
import sys, time, tensorflow as tf, tf_ckpt_ext as tce
checkpoint = tce.Checkpoint(step=(step := tf.Variable(0)))
options = {'step_counter': step, 'checkpoint_interval': 30}
manager = tce.CheckpointManager(checkpoint, sys.argv[1], 2, **options)
manager.restore_or_initialize()
with manager.save_on_preemption():
    while step < 140:
        step.assign_add(1), time.sleep(0.02), manager.save()
manager.save(check_interval=False)
"""


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError):
        return pathlib.Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    return False


class RehearsalTest(util.TestCase):
    def rehearse(self, *command, options=()):
        self.enter_context(mock.patch("tempfile.tempdir", str(self.dir)))
        return util.command("rehearse", *options, "--", *command)

    def test_a_script_that_resumes(self):
        command = [sys.executable, "-c", TRAINER, "{dir}", "none"]
        done = util.python("-m", "tf_ckpt_ext", "rehearse", "--", *command, TMPDIR=str(self.dir))
        self.assertRegex(
            done.stdout, r"after inner/ckpt-[2-5] .*\nAll 3 tensors of inner/ckpt-9 are"
        )
        self.assertRegex(done.stderr, r"2\. Resumed after.*\n +inner/ckpt-[3-9]\n")
        self.assertEmpty(list(self.dir.glob("tf-ckpt-*")))

    @util.parameterized.parameters("starts over", "does not resume", "not deterministic")
    @util.slow
    def test_a_script_that_does_not(self, fault):
        command = [sys.executable, "-c", TRAINER, "{dir}", fault]
        output = self.rehearse(*command, options=["--json", "--keep"])
        found = output.json
        self.assertEqual((output.code, found["verdict"]), (1, fault))
        self.assertTrue(tce.latest_checkpoint(found["kept"] + "/resumed/inner"))
        if fault != "starts over":
            first = int(found["killed_after"][-1]) + 1
            self.assertEqual(found["first_difference"], f"inner/ckpt-{first}")
            self.assertEqual(found["tensors"], ["total"])

    @util.parameterized.parameters("TERM", "usr1")
    @util.slow
    def test_the_work_that_a_signal_loses(self, name):
        command = [sys.executable, "-c", PREEMPTED, "{dir}"]
        output = self.rehearse(*command, options=["--signal", name])
        self.assertEqual(output.code, 0)
        self.assertRegex(
            output.out,
            "saved after SIGTERM, so 0 steps"
            if name == "TERM"
            else r"SIGUSR1, so about \d\d? steps",
        )

    def test_commands_that_cannot_be_rehearsed(self):
        for number in range(3):
            tf.train.Checkpoint(v=tf.Variable(number)).write(str(self.dir / f"saved/m-{number}"))
        at_once = f"cp -r {self.dir}/saved {self.dir}/copy; mv {self.dir}/copy {{dir}}"
        for command, pattern in [
            (["true"], "needs {dir}"),
            (["no-such-program", "{dir}"], "cannot be started"),
            (["sh", "-c", "echo why; exit 3", "{dir}"], "status 3. Its output ends:\nwhy"),
            (["echo", "$HOME", "{dir}"], r"no TensorFlow checkpoint.*\n\$HOME /"),
            (["sh", "-c", at_once], "before it could be"),
        ]:
            output = self.rehearse(*command)
            self.assertEqual(output.code, 2)
            self.assertRegex(output.err, pattern)

    @util.slow
    def test_ctrl_c_leaves_no_process(self):
        file = self.dir / "pids"
        command = ["sh", "-c", f"sleep 600 & echo $$ $! > {file}.new; mv {file}.new {file}; wait"]
        with subprocess.Popen(
            [sys.executable, "-m", "tf_ckpt_ext", "rehearse", "--", *command, "{dir}"],
            env=util.environment(),
        ) as process:
            while not file.exists() and process.poll() is None:
                time.sleep(0.05)
            os.kill(process.pid, signal.SIGINT)
            self.assertEqual(process.wait(60), 130)
        deadline = time.monotonic() + 30
        while any(map(is_alive, file.read_text().split())):
            self.assertLess(time.monotonic(), deadline)


if __name__ == "__main__":
    tf.test.main()
