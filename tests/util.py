"""What the tests share. Import it before TensorFlow runs anything."""

import contextlib
import functools
import io
import json
import logging
import os
import pathlib
import random
import shutil
import subprocess
import sys
import tempfile
import textwrap
import threading
import unittest
from typing import NamedTuple
from unittest import mock

import tensorflow as tf
from absl.testing import parameterized

from tests import parents
from tf_ckpt_ext import __main__ as cli
from tf_ckpt_ext._src.cli import commands
from tf_ckpt_ext._src.runtime import background

ROOT = pathlib.Path(__file__).resolve().parent.parent
REAL_CHECKPOINTS = ROOT.parent / "shared" / "real-checkpoints"
# The fast tests leave out what is marked `slow`, every use of `python`, and most of a `table`.
IS_FAST = bool(os.environ.get("TF_CKPT_FAST_TESTS"))
WRONG_TYPES = [None, 7, "x", [1], {"a": [None]}, True]
_IMPORTS = "import sys, numpy as np, tensorflow as tf, tf_ckpt_ext as tce\n"
_forks_in_test = []
_SLOW = "It is slow. `make test` runs it."
slow = unittest.skipIf(IS_FAST, _SLOW)

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
for gpu in tf.config.list_physical_devices("GPU"):  # Tests start processes that need it too.
    tf.config.experimental.set_memory_growth(gpu, True)


def table(cases, *, fast_step):
    return list(cases)[:: fast_step if IS_FAST else 1]


def environment(**extra):
    path = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    return {**os.environ, "PYTHONPATH": path, "TF_CPP_MIN_LOG_LEVEL": "2", **extra}


def python(*arguments, code=0, before=(), cwd=None, **env):
    """Runs Python in a new process, and checks its exit code."""
    if IS_FAST:
        raise unittest.SkipTest(_SLOW)
    command = [*before, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment(**env), capture_output=True, text=True, timeout=900, cwd=cwd
    )
    return _checked(done, code)


def forked(*arguments, code=0, before=(), **env):
    """As `python` with -c or -m, for a program that does nothing before its imports."""
    if IS_FAST or sys.platform != "linux":
        return python(*arguments, code=code, before=before, **env)
    _forks_in_test.append(arguments)
    parent = _parent(len(_forks_in_test) % 2, *before, **env)
    return _checked(parent.run(list(map(str, arguments))), code)


@functools.cache
def _parent(turn, *before, **env):
    """A test's programs take turns between two, so that an order that rests on hashes shows."""
    return parents.Parent(before, environment(**env))


def _checked(done, code):
    assert done.returncode == code, f"Exit {done.returncode}:\n{done.stdout}\n{done.stderr[-6000:]}"
    return done


def script(source, *arguments, **options):
    return forked("-c", _IMPORTS + textwrap.dedent(source), *arguments, **options)


@contextlib.contextmanager
def working_in(directory):
    before = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)


def flip(path, offset=0):
    data = bytearray(pathlib.Path(path).read_bytes())
    data[offset] ^= 1
    pathlib.Path(path).write_bytes(data)


def data_file(prefix):
    return pathlib.Path(f"{prefix}.data-00000-of-00001")


def keys(prefix):
    return sorted(name for name, _ in tf.train.list_variables(str(prefix)))


def rewrite(prefix, key, text):
    """Replaces a string in a checkpoint of one data file, with good checksums."""
    dtypes = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map()
    names = {"prefix": prefix, "tensor_names": list(dtypes), "shape_and_slices": [""] * len(dtypes)}
    tensors = dict(
        zip(dtypes, tf.raw_ops.RestoreV2(**names, dtypes=list(dtypes.values())), strict=True)
    )
    tf.raw_ops.SaveV2(**names, tensors=list({**tensors, key: tf.constant(text)}.values()))


def mutations(original, count):
    """Seeded variants of some bytes: changed, cut, lengthened or with a part removed."""
    rng = random.Random(0)
    for _ in range(count):
        data, at = bytearray(original), rng.randrange(len(original))
        kind = rng.choice(["bit", "bit", "byte", "byte", "run", "cut", "insert", "remove"])
        if kind == "bit":
            data[at] ^= 1 << rng.randrange(8)
        elif kind == "byte":
            data[at] = rng.choice([0, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        elif kind == "run":
            data[at : at + 6] = b"\xff" * len(data[at : at + 6])
        else:
            end = {"cut": len(data), "insert": at, "remove": at + 3}[kind]
            data[at:end] = rng.randbytes(3) if kind == "insert" else b""
        yield bytes(data)


def with_a_wrong_type(container):
    """Copies with one value replaced, at any depth. Of a long list, only the first few are."""
    is_dict = isinstance(container, dict)
    for key, value in container.items() if is_dict else enumerate(container[:4]):
        deeper = with_a_wrong_type(value) if isinstance(value, dict | list | tuple) else []
        for wrong in [*WRONG_TYPES, *deeper]:
            yield (
                {**container, key: wrong}
                if is_dict
                else [*container[:key], wrong, *container[key + 1 :]]
            )


@contextlib.contextmanager
def writes_held(hold=True):
    """Keeps a background save from writing until the block ends."""
    released, write = threading.Event(), tf.raw_ops.SaveV2

    def held(**arguments):
        assert not hold or released.wait(60)
        return write(**arguments)

    with mock.patch.object(tf.raw_ops, "SaveV2", held):
        try:
            yield
        finally:
            released.set()


class Output(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*words):
    """Runs tf-ckpt in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = commands.run(cli.parser().parse_args(list(map(str, words))))
    return Output(code, out.getvalue(), err.getvalue())


class TestCase(tf.test.TestCase, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        _forks_in_test.clear()
        tf.random.set_seed(None)  # tf.test sets a global seed, which users may not have.
        self.dir = pathlib.Path(tempfile.mkdtemp(prefix="tf-ckpt-test-"))
        self.addCleanup(shutil.rmtree, self.dir, ignore_errors=True)
        self.addCleanup(background.wait_for_all)
        self.prefix = str(self.dir / "ckpt")

    def names(self, directory=None):
        return sorted(os.listdir(directory or self.dir))

    @contextlib.contextmanager
    def warnings(self):
        """Yields a list that gets the library's warnings."""
        messages = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: messages.append(record.getMessage())
        logging.getLogger("absl").addHandler(handler)
        try:
            yield messages
        finally:
            logging.getLogger("absl").removeHandler(handler)

    @contextlib.contextmanager
    def assertWarnsOnce(self, pattern):
        with self.warnings() as messages:
            yield
        self.assertLen(messages, 1, messages)
        self.assertRegex(messages[0], pattern)

    @contextlib.contextmanager
    def graph_session(self):
        config = tf.compat.v1.ConfigProto(device_count={"CPU": 3})
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            yield session

    def assertSameValues(self, first, second):
        self.assertEqual(len(first), len(second))
        for a, b in zip(first, second, strict=True):
            self.assertAllEqual(a.numpy(), b.numpy())

    @contextlib.contextmanager
    def assertSilent(self):
        with self.warnings() as messages:
            yield
        self.assertEqual(messages, [])

    def isolated(self):
        """A command prefix for servers, which bind every interface: a network namespace."""
        prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
        with contextlib.suppress(OSError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
        self.skipTest("No network namespace can be made here.")
