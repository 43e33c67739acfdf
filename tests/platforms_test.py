"""Another machine, tf_keras without its switch, signals to a whole job, and no hard links."""

import datetime
import errno
import functools
import os
import signal
import threading
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import config

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import FitCase, small
from tf_ckpt_ext._src import function
from tf_ckpt_ext._src.fit.inputs import loader_processes
from tf_ckpt_ext._src.manager import machine
from tf_ckpt_ext._src.storage import files


def manager_of(directory, **objects):
    return tce.CheckpointManager(tce.Checkpoint(**objects), directory, 1)


class MachineTest(FitCase):
    def switch_tf32_off(self):
        self.addCleanup(tf.config.experimental.enable_tensor_float_32_execution, True)
        tf.config.experimental.enable_tensor_float_32_execution(False)

    def upgrade(self):
        self.enter_context(mock.patch.dict(machine._VERSIONS, TensorFlow="9.0"))

    def test_another_compiler_is_named_once_after_a_sigterm(self):
        term = tf.keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: batch == 2 and signal.raise_signal(15)
        )
        with self.assertRaises(SystemExit):
            self.fit(small(), callbacks=[term], epochs=2)
        idle = tf.keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
        with self.assertWarnsOnce("jit_compile of model was False and is True"):
            self.go_on((0, 3), small(jit_compile=True), callbacks=[idle], epochs=2)
        with self.assertSilent():
            self.go_on((2, 0), small(jit_compile=True), callbacks=[idle], epochs=3)

    def test_tf32_and_the_compiler_of_a_function(self):
        def start(**options):
            function.uses_xla.clear()  # As in a new process.
            manager = manager_of(self.dir, v=tf.Variable(1.0))
            manager.restore_or_initialize()
            tce.function(lambda: None, **options)
            return manager

        start().save()
        with self.assertSilent():
            start().save()
        self.switch_tf32_off()
        with self.assertWarnsOnce("TF32 was on and is off; jit_compile of .* False and is True"):
            manager = start(jit_compile=True)
            manager.save(), manager.save()

    def test_two_functions_of_one_name_are_no_change(self):
        def define(jit_compile):
            return tce.function(lambda: None, jit_compile=jit_compile)

        define(True), define(False)
        manager_of(self.dir).save()
        function.uses_xla.clear()
        define(True)
        with self.assertSilent():
            manager = manager_of(self.dir)
            self.assertTrue(manager.restore_or_initialize() and manager.save())

    def test_another_device(self):
        with mock.patch("platform.machine", return_value="riscv64"):
            manager_of(self.dir).save()
        if len(tf.config.get_visible_devices()) > 1:
            self.skipTest("With an accelerator, the kind of CPU is not recorded.")
        manager = manager_of(self.dir)
        manager.restore_or_initialize()
        with self.assertWarnsOnce("the device was riscv64 CPU and is "):
            manager.save()

    def test_a_program_that_trains_nothing_hears_nothing(self):
        self.fit(small())
        manager_of(self.dir / "loop", v=tf.Variable(1.0)).save()
        self.switch_tf32_off()
        with self.assertSilent():
            self.go_on(None, small())
            self.assertTrue(
                manager_of(self.dir / "loop", v=tf.Variable(0.0)).restore_or_initialize()
            )

    def test_an_upgrade_that_changes_no_step_is_not_named(self):
        self.stop_at((1, 4), small(), epochs=2)
        self.upgrade()
        with self.assertSilent():
            self.assertIn("are identical", self.go_on((1, 0), small(), epochs=2))

    def warning_of_a_difference(self, between=lambda: None):
        with self.warnings() as said:
            for change in (1.0, 2.0):
                checkpoint = tce.Checkpoint(v=tf.Variable([0.0]))
                manager = tce.CheckpointManager(
                    checkpoint, self.dir, 1, save_every_seconds=999, check_resume=True
                )
                manager.restore_or_initialize() or manager.save(check_interval=False)
                checkpoint.v.assign_add([change])
                manager.save()
                between()
        self.assertLen(said, 1)
        return said[0]

    def test_a_difference_names_the_versions_and_rounding(self):
        said = self.warning_of_a_difference(self.upgrade)
        self.assertIn(f"TensorFlow was {tf.__version__} and is 9.0", said)
        self.assertRegex(said, "Rounding can also.*enable_op_determinism")

    def test_op_determinism_rules_rounding_out(self):
        self.addCleanup(config.disable_op_determinism)
        tf.config.experimental.enable_op_determinism()
        self.assertNotIn("ounding", self.warning_of_a_difference())


class WithoutSwitchTest(util.TestCase):
    def test_in_a_process_that_imports_tf_keras(self):
        done = util.python("-m", "tests.without_switch", TF_USE_LEGACY_KERAS="0")
        self.assertRegex(done.stderr, r"Ran 1\d tests .*\n\nOK")


_JOB = """
import os, signal, time
os.setsid()
directory, phase, fault = sys.argv[1:]
X = np.ones((2, 4), "f")

class Data(tf.keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 4 and self.phase == phase:
            while not os.path.exists(f"{directory}/{phase}"):
                time.sleep(0.05)
            print(os.getpid(), flush=True)
            if fault == "job":
                os.killpg(0, signal.SIGTERM)
            else:
                os.kill(os.getpid() if fault == "loader" else os.getppid(), signal.SIGKILL)
            time.sleep(0.5)
        return X, X

class Begun(tf.keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        open(f"{directory}/train", "w").close()

    def on_test_batch_begin(self, batch, logs=None):
        open(f"{directory}/test", "w").close()

train, test = (Data(workers=2, use_multiprocessing=True) for _ in range(2))
train.phase, test.phase = "train", "test"
model = tf.keras.Sequential([tf.keras.Input([4]), tf.keras.layers.Dense(4)])
model.compile("sgd", "mse")
options = {"shuffle": False, "verbose": 0, "callbacks": [Begun()]}
tce.fit(model, train, validation_data=test, epochs=2, directory=directory, **options)
"""


class SignalTest(FitCase):
    """A script's output ends only when its loaders have, so a loader that stays is a timeout."""

    @util.parameterized.parameters(("train", range(1, 6)), ("test", [6]))
    def test_a_sigterm_to_the_whole_job_ends_in_a_checkpoint(self, phase, steps):
        util.script(_JOB, self.dir, phase, "job", code=143)
        self.assertIn(tce.latest_checkpoint(self.dir), [f"{self.prefix}-{n}" for n in steps])

    def test_a_loader_outlives_a_signal_at_its_very_start(self):
        source = """
            import os, signal
            from tf_ckpt_ext._src.fit.inputs.loader_processes import Loaders

            class Masks:
                def __getitem__(self, index):
                    return signal.pthread_sigmask(signal.SIG_BLOCK, [])

            os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))
            with Loaders(Masks(), 2) as loaders:
                print(loaders.load(0).result(), Masks()[0])
        """
        self.assertEqual(util.script(source).stdout.strip(), "set() set()")

    def test_a_loader_that_dies_is_an_error(self):
        done = util.script(_JOB, self.dir, "train", "loader", code=1)
        self.assertIn("BrokenProcessPool", done.stderr)

    def test_loaders_end_with_a_trainer_that_is_killed(self):
        self.assertNotEmpty(util.script(_JOB, self.dir, "train", "trainer", code=-9).stdout)

    def test_validation_in_processes_is_as_under_keras(self):
        class Shifting(tf.keras.utils.PyDataset):
            shift = 0.0

            def __len__(self):
                return 3

            def __getitem__(self, index):
                return np.full((2, 4), index + self.shift, "f"), np.ones((2, 1), "f")

            def on_epoch_end(self):
                self.shift += 1

        x, y = np.ones((4, 4), "f"), np.ones((4, 1), "f")
        in_processes = Shifting(workers=2, use_multiprocessing=True)
        options = {"x": x, "y": y, "epochs": 2, "verbose": 0}
        ours = self.fit(small(), validation_data=in_processes, **options)
        self.assertAllClose(
            ours.history, small().fit(validation_data=Shifting(), **options).history
        )

    @util.parameterized.parameters("on_epoch_begin", "on_epoch_end")
    def test_a_batch_that_is_loaded_after_a_hook_shows_its_change(self, hook):
        class Shifting(tf.keras.utils.PyDataset):
            shift = 0

            def __getitem__(self, index):
                return index + self.shift

        dataset = Shifting(workers=2, use_multiprocessing=True)
        setattr(dataset, hook, functools.partial(setattr, dataset, "shift", 10))
        with loader_processes.for_evaluation(dataset) as stand_in:
            self.assertEqual(stand_in[1], 1)
            getattr(stand_in, hook)()
            self.assertEqual(stand_in[1], 11)

    def test_a_time_limit_on_a_thread_leaves_the_main_threads_handlers(self):
        entered, released = threading.Event(), threading.Event()

        def limited():
            limit = datetime.timedelta(hours=1)
            with manager_of(self.dir / "a").save_on_preemption(signals=[], time_limit=limit):
                entered.set(), released.wait(60)

        before = signal.getsignal(signal.SIGTERM)
        (thread := threading.Thread(target=limited)).start()
        entered.wait(60)
        with manager_of(self.dir / "b").save_on_preemption():
            ours = signal.getsignal(signal.SIGTERM)
            released.set(), thread.join()
            self.assertIs(signal.getsignal(signal.SIGTERM), ours)
        self.assertIs(signal.getsignal(signal.SIGTERM), before)


class WithoutLinksTest(util.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch("os.link", side_effect=OSError(errno.EOPNOTSUPP, "No")))

    def test_the_file_that_was_written_is_the_one_that_stays(self):
        written, write = [], tf.raw_ops.SaveV2

        def note(**arguments):
            write(**arguments)
            written.extend(path.stat().st_ino for path in self.dir.glob("*/**/*.data-*"))

        checkpoint = tce.Checkpoint(v=tf.Variable(0.0))
        for value in (1.0, 2.0):  # The second overwrites the first.
            checkpoint.v.assign(value)
            with mock.patch.object(tf.raw_ops, "SaveV2", note):
                checkpoint.write(self.prefix)
            self.assertEqual(os.stat(util.data_file(self.prefix)).st_ino, written[-1])

    @util.parameterized.parameters(1, 2)
    def test_whichever_rename_fails_a_checkpoint_is_whole(self, number):
        rename = files.rename
        for failing in range(1, 9):
            directory, calls = self.dir / str(failing), []

            def fail(*paths, calls=calls, failing=failing):
                calls.append(paths)
                if len(calls) == failing:
                    raise KeyboardInterrupt
                rename(*paths)

            manager = manager_of(directory, v=(saved := tf.Variable(1.0)))
            manager.save(1), saved.assign(2.0)
            with mock.patch.object(files, "rename", fail):
                try:
                    manager.save(number)
                except KeyboardInterrupt:
                    self.assertGreaterEqual(len(calls), failing)
            manager = manager_of(directory, v=(live := tf.Variable(0.0)))
            manager.restore_or_initialize()
            self.assertEqual(live.numpy(), 2.0)  # The journal comes before every rename.
            tf.train.Checkpoint(v=live).restore(tf.train.latest_checkpoint(directory))
            self.assertIn(live.numpy(), (1.0, 2.0))
            manager.save(3)
            self.assertFalse([path for path in directory.iterdir() if path.is_dir()])
        self.assertLess(len(calls), failing)


if __name__ == "__main__":
    tf.test.main()
