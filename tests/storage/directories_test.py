"""A save harms nothing that it did not write, and trusts a file only as far as it is whole."""

import collections
import contextlib
import itertools
import json
import os
import random
import shutil
import sys
import time
import tracemalloc
import types
import unittest
import uuid
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src.storage import files, locks, staging


def run(directory, keep=1, **options):
    variable = tf.Variable(tf.zeros([1000]))
    return variable, tce.CheckpointManager(tce.Checkpoint(v=variable), directory, keep, **options)


def save_next(variable, manager):
    variable.assign_add(tf.ones([1000]))
    return manager.save()


def tree(root):
    paths = [path for path in root.rglob("*") if path.is_symlink() or path.is_file()]
    return {p: os.readlink(p) if p.is_symlink() else p.read_bytes() for p in paths}


@unittest.skipUnless(os.name == "posix", "It makes links.")
class BystanderTest(util.TestCase):
    @util.parameterized.parameters(range(6))
    def test_whatever_else_is_there_stays(self, seed):
        rng, folder, beside = random.Random(seed), self.dir / "run", self.dir / "beside"
        tce.save_dataset(tf.data.Dataset.range(3), beside)
        tce.Checkpoint(v=tf.Variable(1)).write(beside / "ckpt-1")
        folder.mkdir()
        names = [
            "train.py",
            "faiss.index",
            "7",
            "notes",
            "tf-ckpt-staging-x",
            "tf-ckpt-staging-a-1-b",
        ]
        for name in rng.sample(names, 5):
            kind = rng.choice(["file", "link", "folder"][: 2 if name.endswith("-b") else 3])
            if kind == "link":
                (folder / name).symlink_to(rng.choice([beside, beside / "ckpt-1.index"]))
            else:
                path = folder / name / "inner" if kind == "folder" else folder / name
                path.parent.mkdir(exist_ok=True), path.write_bytes(rng.randbytes(60))
                os.utime(path, (0, 0))
        before = tree(self.dir)
        for _ in range(4):
            listed = [*rng.sample([*names, "faiss", "../beside/ckpt-1"], 6), "ckpt-0"]
            tce.Checkpoint(v=tf.Variable(tf.ones([1000]))).write(folder / "ckpt-0")
            lines = [
                f'all_model_checkpoint_paths: "{n}" all_model_checkpoint_timestamps: 5'
                for n in listed
            ]
            (folder / "checkpoint").write_text(
                "\n".join(['model_checkpoint_path: "ckpt-0"', *lines])
            )
            saver = tce.Saver({"v": tf.Variable(1)}, max_to_keep=1, adopt_existing=True)
            rng.choice(
                [
                    lambda: run(folder)[1].save(),
                    lambda saver=saver: saver.save(None, folder / "m"),
                    lambda: tce.save_dataset(tf.data.Dataset.range(2), folder),
                ]
            )()
            self.assertContainsSubset(before.items(), tree(self.dir).items())

    def test_a_snapshot_saved_over_links_to_another(self):
        tce.save_dataset(tf.data.Dataset.range(5), self.dir / "a")
        (self.dir / "b").mkdir()
        for path in (self.dir / "a").iterdir():
            (self.dir / "b" / path.name).symlink_to(path)
        tce.save_dataset(tf.data.Dataset.range(7), self.dir / "b")
        self.assertEqual([len(list(tce.load_dataset(self.dir / name))) for name in "ab"], [5, 7])


class JournalTest(util.TestCase):
    def stopped_after_its_journal(self):
        """Leaves ckpt-1, of ones, and a staged ckpt-2, of twos. Returns the journal."""
        shutil.rmtree(self.dir)
        variable, manager = run(self.dir)
        save_next(variable, manager)
        with (
            mock.patch.object(staging, "carry_out", side_effect=OSError),
            self.assertRaises(OSError),
        ):
            save_next(variable, manager)
        return next(self.dir.glob("*/tf-ckpt-commit.json"))

    def assertResumesAt(self, *allowed):
        variable, manager = run(self.dir)
        manager.restore_or_initialize()
        self.assertIn(float(variable[0]), allowed)
        self.assertTrue(tce.verify(save_next(variable, manager)).ok)

    @util.parameterized.product(
        pattern=["*.index", "*.data-*"],
        damage=[os.remove, lambda path: os.truncate(path, 50), lambda path: util.flip(path, 9)],
    )
    def test_a_staged_file_that_is_damaged(self, pattern, damage):
        damage(next(self.stopped_after_its_journal().parent.glob(pattern)))
        self.assertResumesAt(1)

    @util.parameterized.parameters("prune", "set_aside", "state_file")
    def test_a_journal_that_leads_out_of_its_directory(self, field):
        outside = tce.Checkpoint(v=tf.Variable(1)).write(f"{self.dir}-outside/ckpt")
        self.addCleanup(shutil.rmtree, folder := self.dir.with_name(f"{self.dir.name}-outside"))
        before = tree(folder)
        name = os.path.relpath(outside, self.dir)
        edits = {"prune": [f"{name}.index"], "set_aside": {name: "x"}, "state_file": name}
        journal = self.stopped_after_its_journal()
        journal.write_text(json.dumps({**json.loads(journal.read_text()), field: edits[field]}))
        self.assertResumesAt(1)
        self.assertEqual(tree(folder), before)

    def test_a_later_release(self):
        journal = self.stopped_after_its_journal()
        self.assertResumesAt(2)
        journal = self.stopped_after_its_journal()
        journal.write_text(json.dumps({**json.loads(journal.read_text()), "version": 3}))
        before = tree(self.dir)
        with self.assertRaisesRegex(tce.errors.CheckpointError, "later release"):
            tce.Checkpoint(v=tf.Variable(1)).save(self.prefix)
        self.assertEqual(tree(self.dir), before)

    def test_wrong_types_in_a_journal(self):
        fields = json.loads(self.stopped_after_its_journal().read_text())
        for field, value in itertools.product(fields, util.WRONG_TYPES):
            journal = self.stopped_after_its_journal()
            journal.write_text(json.dumps({**json.loads(journal.read_text()), field: value}))
            with contextlib.suppress(tce.errors.CheckpointError):
                self.assertResumesAt(1, 2)

    def test_wrong_types_in_a_record(self):
        def make():
            model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
            numbers, noise = tf.data.Dataset.range(3), tf.random.Generator.from_seed(1)
            noisy = numbers.map(lambda _: noise.normal([]))
            checkpoint = tce.Checkpoint(m=model, d=tce.ResumableDataset(noisy), i=iter(numbers))
            tf.random.set_seed(1), tf.random.get_global_generator(), tf.keras.random.normal([1])
            checkpoint.r, checkpoint.s = tce.GlobalRandomState(), tce.State(a=1)
            return tce.CheckpointManager(checkpoint, self.dir, 1, best_metric="loss")

        manager, edits = make(), 0
        prefix = manager.save(metrics={"loss": 1})
        dtypes = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map()
        for key in [key for key in dtypes if dtypes[key] == tf.string]:
            text = tf.train.load_variable(prefix, key)
            for record in util.with_a_wrong_type(json.loads(text) if text[:1] == b"{" else {}):
                util.rewrite(prefix, key, json.dumps(record))
                with contextlib.suppress(tce.errors.CheckpointError):
                    if key.endswith(("metrics", "retention")):
                        util.command("ls", self.dir), manager.best_checkpoint
                    manager.restore_or_initialize()
                edits += 1
            util.rewrite(prefix, key, text)
        self.assertGreater(edits, 400)

    @unittest.skipUnless(os.name == "posix", "It makes sparse files.")
    @util.parameterized.parameters(("ckpt-2.index", 1), ("checkpoint", 2))
    def test_a_file_beyond_its_limit(self, name, expected):
        variable, manager = run(self.dir, 2)
        save_next(variable, manager), save_next(variable, manager)
        os.truncate(self.dir / name, 8 << 30)
        with self.warnings() as warnings:
            self.assertResumesAt(expected)
        self.assertIn("8,589,934,592 bytes", warnings[0])


class LimitTest(util.TestCase):
    @util.parameterized.parameters(b"\0", b"x", b"# A note.\n" + b" " * 999)
    def test_a_state_file_just_under_its_limit(self, filling):
        path = run(self.dir)[1].save()
        with open(self.dir / "checkpoint", "ab") as file:
            file.write(filling * ((63 << 20) // len(filling)))
        tracemalloc.start(), self.addCleanup(tracemalloc.stop)
        self.assertEqual(tce.latest_checkpoint(self.dir), path)
        self.assertLess(tracemalloc.get_traced_memory()[1], 2.1 * (63 << 20))

    def test_ctrl_c_while_an_index_is_checked(self):
        path = run(self.dir)[1].save()
        with mock.patch.object(tf.io, "TFRecordWriter", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, tce.verify, path)


class ReadingTest(util.TestCase):
    def setUp(self):
        super().setUp()
        variable, manager = run(self.dir, 9)
        for _ in range(5):
            save_next(variable, manager)
        self.state = self.dir / "checkpoint"

    def test_whatever_tensorflow_parses(self):
        for text in [
            'model_checkpoint_path: "ckpt-2"  # diverged\n',
            '# model_checkpoint_path: "ckpt-4"\nmodel_checkpoint_path:\n  \'ckpt\' "-2"',
            'all_model_checkpoint_paths: ["ckpt-1", "ckpt-2"], model_checkpoint_path: "\\x63kpt-2"',
            'model_checkpoint_path: "ckpt-4" model_checkpoint_path: "ckpt-2"',
        ]:
            self.state.write_text(text)
            with self.assertSilent():
                self.assertEqual(tce.latest_checkpoint(self.dir), f"{self.prefix}-2")
            self.assertEqual(tf.train.latest_checkpoint(self.dir), f"{self.prefix}-2")

    def test_a_state_file_that_cannot_be_parsed(self):
        self.state.write_text("model_checkpoint_path = ckpt-2")
        with self.assertWarnsOnce('state file .* damaged.*Expected ":"'):
            self.assertEqual(tce.latest_checkpoint(self.dir), f"{self.prefix}-5")

    def test_a_fallback_follows_the_state_file(self):
        listed = "".join(f'all_model_checkpoint_paths: "ckpt-{n}"\n' for n in (2, 1, 3))
        self.state.write_text(f'model_checkpoint_path: "ckpt-3"\n{listed}')
        util.data_file(f"{self.prefix}-3").unlink()
        self.assertEqual(tce.latest_checkpoint(self.dir), f"{self.prefix}-1")

    @util.parameterized.parameters("NotFound", "Internal", "Aborted", "InvalidArgument")
    def test_only_damage_is_damage(self, kind):
        error, read = getattr(tf.errors, f"{kind}Error"), tf.raw_ops.RestoreV2

        def failing(**arguments):
            if arguments["prefix"].numpy().endswith(b"-5"):
                raise error(None, None, "Could not list the directory")
            return read(**arguments)

        manager = run(self.dir, 9)[1]
        with (
            mock.patch.object(tf.raw_ops, "RestoreV2", failing),
            self.assertRaises(error) as caught,
        ):
            manager.restore_or_initialize()
        self.assertNotIsInstance(caught.exception, tce.errors.CheckpointError)
        manager.save()
        self.assertEmpty(list(self.dir.glob("*damaged*")))


class PlatformTest(util.TestCase):
    def test_fresh_staging_folders_of_others_stay(self):
        elsewhere = self.dir / f"tf-ckpt-staging-0123abcd-{os.getpid()}-a"
        twin = self.dir / f"tf-ckpt-staging-{locks.host_id()}-{os.getpid()}-a"
        elsewhere.mkdir(), twin.mkdir()
        with mock.patch.object(locks, "fcntl", None):
            run(self.dir)[1].save()
        self.assertTrue(twin.exists())
        run(self.dir)[1].save()
        self.assertEqual([elsewhere.exists(), twin.exists()], [True, os.name != "posix"])

    @unittest.skipUnless(sys.platform == "linux", "It adds what macOS has.")
    def test_file_urls_are_synced_and_locked(self):
        with (
            mock.patch("fcntl.F_FULLFSYNC", 51, create=True),
            mock.patch("fcntl.fcntl") as full_sync,
            mock.patch("fcntl.flock") as lock,
        ):
            run(f"file://{self.dir}")[1].save()
        self.assertEqual({call.args[1] for call in full_sync.call_args_list}, {51})
        self.assertTrue(lock.called)

    def test_names_that_differ_only_in_case(self):
        saver = tce.Saver({"v": tf.Variable(1)}, max_to_keep=1)
        saver.save(None, self.dir / "Model", 1)
        self.assertTrue(tce.verify(saver.save(None, self.dir / "model", 1)).ok)
        self.assertLen(self.names(), 3)

    @unittest.skipUnless(os.name == "nt", "Only Windows refuses.")
    def test_a_save_waits_for_a_reader(self):
        manager = run(self.dir, async_save=True)[1]
        manager.save(), manager.sync()
        with open(self.dir / "checkpoint"):
            manager.save()
            time.sleep(2)
        manager.sync()
        self.assertEqual(tce.latest_checkpoint(self.dir), f"{self.prefix}-2")


class ObjectStoreTest(util.TestCase):
    @contextlib.contextmanager
    def counted(self):
        counts = collections.Counter()

        def counting(name, operation, amount):
            def run(*args, **kwargs):
                result = operation(*args, **kwargs)
                counts[name] += amount(args, result)
                return result

            return run

        with contextlib.ExitStack() as stack:
            for owner, name, amount in [
                (tf.io.gfile, "copy", lambda args, _: files.size(args[1])),
                (tf.io.gfile.GFile, "read", lambda args, data: len(data)),
                (tf.io.gfile.GFile, "write", lambda args, _: len(args[1])),
                (tf.raw_ops, "RestoreV2", lambda *_: 1),
            ]:
                stack.enter_context(
                    mock.patch.object(owner, name, counting(name, getattr(owner, name), amount))
                )
            yield counts

    def test_another_hosts_empty_staging_folder_stays(self):
        directory, stat = f"ram://{uuid.uuid4()}", tf.io.gfile.stat
        tf.io.gfile.makedirs(staged := f"{directory}/tf-ckpt-staging-0123abcd-1-a")

        def as_on_gcs(path):
            undated = types.SimpleNamespace(is_directory=True, length=0, mtime_nsec=0)
            return undated if path == staged else stat(path)

        with mock.patch.object(tf.io.gfile, "stat", as_on_gcs):
            run(directory)[1].save()
        self.assertIn(files.split(staged)[1], files.listing(directory))

    def test_bytes_and_operations_beside_tensorflows(self):
        variables = [tf.Variable(tf.ones([10_000])) for _ in range(100)]
        found = {}
        for package in (tf.train, tce):
            manager = package.CheckpointManager(
                package.Checkpoint(v=variables), f"ram://{uuid.uuid4()}", 1
            )
            with self.counted() as found[package]:
                path = [manager.save(number) for number in (1, 2, 2)][-1]
        self.assertEqual(found[tce]["copy"], found[tf.train]["copy"])
        self.assertEqual(found[tce]["RestoreV2"], 0)
        self.assertLess(found[tce]["read"] + found[tce]["write"], 0.03 * 3 * 4_000_000)
        with self.counted() as counts:
            self.assertTrue(tce.verify(path).ok)
        self.assertEqual(counts["RestoreV2"], 1)

    def test_how_often_a_directory_is_listed(self):
        directory = str(self.dir)  # ram:// takes a listing to tell that a folder is one.

        @contextlib.contextmanager
        def four_listings_at_most():
            with mock.patch.object(files, "listing", wraps=files.listing) as listing:
                yield
            self.assertBetween(listing.call_args_list.count(mock.call(directory)), 1, 4)

        for number in range(1, 7):
            with four_listings_at_most():
                manager = run(directory, 3, best_metric="loss")[1]
                restored = manager.restore_or_initialize()
            self.assertEqual(restored, manager.checkpoints[-1] if number > 1 else None)
            with four_listings_at_most():
                self.assertEndsWith(manager.save(metrics={"loss": 1}), f"ckpt-{number}")
        with four_listings_at_most():
            saver = tce.Saver({"v": tf.Variable(1)}, max_to_keep=1, adopt_existing=True)
            saver.save(None, f"{directory}/m")

    @util.parameterized.parameters(1, 2)
    def test_a_failure_at_each_rename(self, second_number):
        rename = tf.io.gfile.rename
        for nth in itertools.count():
            directory, calls = f"ram://{uuid.uuid4()}", itertools.count()
            variable, manager = run(directory)
            save_next(variable, manager), variable.assign(variable * 2)

            def faulty(*args, nth=nth, calls=calls, **kwargs):
                if next(calls) == nth:
                    raise tf.errors.UnavailableError(None, None, "")
                rename(*args, **kwargs)

            with (
                mock.patch.object(tf.io.gfile, "rename", faulty),
                contextlib.suppress(tf.errors.OpError),
            ):
                manager.save(second_number)
            # With the slash, since on Windows TensorFlow would add a backslash.
            latest = tf.train.get_checkpoint_state(f"{directory}/").model_checkpoint_path
            reader = tf.compat.v1.train.NewCheckpointReader(latest)  # TensorFlow finds a whole one.
            self.assertTrue(reader.get_tensor("v/.ATTRIBUTES/VARIABLE_VALUE").all())
            variable, manager = run(directory)
            manager.restore_or_initialize()
            self.assertEqual(variable[0], 2)
            manager.save(3)
            self.assertLen(files.listing(directory), 3)
            if next(calls) <= nth:
                return self.assertGreater(nth, 2)


if __name__ == "__main__":
    tf.test.main()
