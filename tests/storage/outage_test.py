"""A store whose requests fail, as a bucket's do when its host's name does not resolve."""

import contextlib
import itertools
import uuid
from unittest import mock

import tensorflow as tf
from tensorflow.python.lib.io import file_io

import tf_ckpt_ext as tce
from tests import util

REQUESTS = [
    *("Stat", "IsDirectory", "FileExists", "GetChildren", "RecursivelyCreateDir"),
    *("RenameFile", "CopyFile", "DeleteFile", "DeleteRecursively"),
    *("WritableFile", "BufferedInputStream"),
]


@contextlib.contextmanager
def failing(fails):
    """Yields the list of the requests. Request number n fails if `fails(n)`."""
    real, made = file_io._pywrap_file_io, []

    def request_of(name):
        def request(path, *arguments):
            if tf.compat.as_str(path).startswith("ram://"):
                made.append((name, path))
                if fails(len(made)):
                    raise tf.errors.FailedPreconditionError(None, None, "Could not resolve host.")
            return getattr(real, name)(path, *arguments)

        return request

    client = mock.Mock(wraps=real, **{name: request_of(name) for name in REQUESTS})
    with mock.patch.object(file_io, "_pywrap_file_io", client):
        yield made


class OutageTest(util.TestCase):
    def start(self, directory, **options):
        value = tf.Variable(0)
        manager = tce.CheckpointManager(tce.Checkpoint(value=value), directory, 1, **options)
        manager.restore_or_initialize()
        return value, manager

    def saved_run(self):
        directory = f"ram://{uuid.uuid4().hex}/run"
        self.addCleanup(tf.io.gfile.rmtree, directory)
        value, manager = self.start(directory)
        manager.save(value.assign(1))
        return directory, value, manager

    def test_an_outage_is_no_empty_directory(self):
        directory = self.saved_run()[0]
        for look in (self.start, tce.latest_checkpoint, tce.best_checkpoint):
            with failing(lambda n: True), self.assertRaisesRegex(tf.errors.OpError, "resolve"):
                look(directory)

    @util.parameterized.named_parameters(("pruning", 2), ("overwriting", 1))
    def test_each_request_of_a_save(self, number):
        for failed in itertools.count(1, 5 if util.IS_FAST else 1):
            directory, value, manager = self.saved_run()
            allowed = [1, 2]
            value.assign(2)
            with failing(failed.__eq__) as made, contextlib.suppress(tf.errors.OpError):
                manager.save(number)
                allowed = [2]
            if len(made) < failed:
                break
            with self.subTest(request=made[failed - 1]):
                value, manager = self.start(directory)
                self.assertIn(int(value), allowed)
                manager.save(value.assign(3))
                self.assertEqual(int(self.start(directory)[0]), 3)
        self.assertGreater(failed, 20)

    def test_each_request_of_a_restore(self):
        directory, value, _ = self.saved_run()
        older = tce.Checkpoint(value=tf.Variable(-1))
        older.write(f"{directory}/ckpt-0")
        for failed in itertools.count(1):
            with failing(failed.__eq__) as made, contextlib.suppress(tf.errors.OpError):
                self.assertEqual(int(self.start(directory)[0]), 1, made[: failed + 1][-1])
            if len(made) < failed:
                break
        self.assertGreater(failed, 10)

    def test_an_evaluator_outlives_a_read_that_comes_up_short(self):
        directory, read = self.saved_run()[0], file_io.FileIO.read
        failures = [tf.errors.InternalError(None, None, "File contents are inconsistent.")]

        def short_once(file, *arguments):
            if failures:
                raise failures.pop()
            return read(file, *arguments)

        with mock.patch.object(file_io.FileIO, "read", short_once):
            self.assertEqual(list(tce.unevaluated(directory, timeout=0)), [f"{directory}/ckpt-1"])


if __name__ == "__main__":
    tf.test.main()
