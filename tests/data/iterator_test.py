"""Iterators of every kind, through a saveable and through a string."""

import itertools

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

v1 = tf.compat.v1
Dataset = tf.data.Dataset
KINDS = ("eager", "one_shot", "initializable", "from_structure")


class Run:
    """One iterator, in a graph and session of its own unless it is eager."""

    def __init__(self, kind, make_dataset, *, string=False, embed=False, initialize=True):
        self.session = self._initializer = None
        self._string, self._embed = string, embed
        if kind == "eager":
            self.iterator = iter(make_dataset())
            self._saver = tce.Saver(
                [tce.IteratorSaveable(self.iterator, "it", embed_dataset=embed)]
            )
            return
        with tf.Graph().as_default() as graph:
            if kind == "one_shot":
                self.iterator = v1.data.make_one_shot_iterator(make_dataset())
            elif kind == "initializable":
                self.iterator = v1.data.make_initializable_iterator(make_dataset())
                self._initializer = self.iterator.initializer
            else:
                dtype = make_dataset().element_spec.dtype if make_dataset else tf.int64
                self.iterator = v1.data.Iterator.from_structure(dtype, [])
                self._initializer = make_dataset and self.iterator.make_initializer(make_dataset())
            self._next = self.iterator.get_next()
            self._saver = tce.Saver(
                [tce.IteratorSaveable(self.iterator, "it", embed_dataset=embed)]
            )
            self._path = v1.placeholder(tf.string, [])
            self._write, self._read = self._write_string(self._path), self._read_string(self._path)
        graph.finalize()
        self.session = v1.Session(graph=graph)
        if initialize:
            self.initialize()

    def _write_string(self, path):
        state = tce.serialize_iterator(self.iterator, embed_dataset=self._embed)
        return tf.io.write_file(path, state)

    def _read_string(self, path):
        return tce.deserialize_iterator(
            self.iterator, tf.io.read_file(path), embed_dataset=self._embed
        )

    def initialize(self):
        if self._initializer:
            self.session.run(self._initializer)

    def take(self, count=1000):
        found = []
        try:
            while len(found) < count:
                found.append(
                    self.session.run(self._next)
                    if self.session
                    else self.iterator.get_next().numpy()
                )
        except tf.errors.OutOfRangeError:
            pass
        return found

    def save(self, path):
        if not self.session:
            return self._write_string(path) if self._string else self._saver.save(None, path)
        with self.session.graph.as_default():
            if self._string:
                return self.session.run(self._write, {self._path: path})
            return self._saver.save(self.session, path)

    def restore(self, path, **options):
        if not self.session:
            return (
                self._read_string(path)
                if self._string
                else self._saver.restore(None, path, **options)
            )
        with self.session.graph.as_default():
            if self._string:
                return self.session.run(self._read, {self._path: path})
            return self._saver.restore(self.session, path, **options)


class IteratorTest(util.TestCase):
    def records(self):
        paths = [self.dir / f"records-{n}" for n in range(2)]
        for number, path in enumerate(paths):
            path.write_bytes(b"HEAD" + b"".join(b"%d-%d" % (number, n) for n in range(3)) + b"T")
        return tf.data.FixedLengthRecordDataset(list(map(str, paths)), 3, 4, 1).repeat(2)

    @util.parameterized.parameters(itertools.product(KINDS, [False, True], [False, True]))
    def test_every_position(self, kind, string, records):
        make = self.records if records else lambda: Dataset.range(2, 8).repeat(2)
        expected = Run(kind, make).take()
        self.assertLen(expected, 12)
        saving, other = Run(kind, make, string=string), Run(kind, make, string=string)
        for position in range(14):  # From unused, through the second epoch, to exhausted.
            saving.save(f"{self.prefix}-{position}")
            other.restore(f"{self.prefix}-{position}")
            self.assertEqual(other.take(), expected[position:])
            saving.take(1)
        saving.restore(f"{self.prefix}-11")
        self.assertEqual(saving.take(), expected[11:])

    def test_new_process(self):
        iterator = iter(Dataset.range(9).shuffle(9, seed=1))
        next(iterator)
        tce.Saver([iterator]).save(None, self.prefix)
        source = """
            iterator = iter(tf.data.Dataset.range(9).shuffle(9, seed=1))
            tce.Saver([iterator]).restore(None, sys.argv[1])
            print([int(x) for x in iterator])
        """
        self.assertEqual(
            util.script(source, self.prefix).stdout.strip(), str(list(map(int, iterator)))
        )

    @util.parameterized.parameters(False, True)
    def test_never_initialized(self, string):
        first = Run("initializable", lambda: Dataset.range(5), string=string)
        first.take(2)
        first.save(self.prefix)
        second = Run("initializable", lambda: Dataset.range(5), string=string, initialize=False)
        second.restore(self.prefix)
        self.assertEqual(second.take(), [2, 3, 4])

    def test_a_fed_iterator_must_be_initialized_first(self):
        for saving in (True, False):
            with self.graph_session() as session:
                stop = v1.placeholder(tf.int64, [])
                iterator = v1.data.make_initializable_iterator(Dataset.range(stop))
                saver = tce.Saver([iterator])
                if not saving:
                    with self.assertRaisesRegex(
                        tf.errors.FailedPreconditionError, "Run its initializer first"
                    ):
                        saver.restore(session, self.prefix)
                session.run(iterator.initializer, {stop: 5})
                if saving:
                    session.run(iterator.get_next())
                    saver.save(session, self.prefix)
                saver.restore(session, self.prefix)
                self.assertEqual(session.run(iterator.get_next()), 1)

    @util.parameterized.parameters(*KINDS)
    def test_a_file_that_is_gone(self, kind):
        first, second = Run(kind, self.records), Run(kind, self.records)
        first.take(1)
        first.save(self.prefix)
        (self.dir / "records-0").unlink()
        with self.assertRaisesRegex(tf.errors.NotFoundError, "records-0"):
            second.restore(self.prefix)
        with self.assertRaises(tce.errors.CheckpointNotFoundError):
            second.restore(self.prefix + "-gone")

    @util.parameterized.parameters(itertools.product(KINDS, [False, True]))
    def test_another_element_type(self, kind, string):
        Run(kind, lambda: Dataset.range(5), string=string).save(self.prefix)
        other = Run(kind, lambda: Dataset.range(5, output_type=tf.float32), string=string)
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "was int64, is float32"):
            other.restore(self.prefix)

    def test_keys_match_stock(self):
        stock = v1.data.experimental.make_saveable_from_iterator, v1.train.Saver
        for writer, reader in itertools.permutations([stock, (tce.IteratorSaveable, tce.Saver)]):
            for saveable, saver in (writer, reader):
                with self.graph_session() as session:
                    iterator = v1.data.make_initializable_iterator(Dataset.range(5))
                    v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable(iterator))
                    session.run(iterator.initializer)
                    if saver is writer[1]:
                        session.run(iterator.get_next())
                        saver().save(session, self.prefix)
                    else:
                        saver().restore(session, self.prefix)
                    self.assertEqual(session.run(iterator.get_next()), 1)

    @util.parameterized.parameters(itertools.product(KINDS, [False, True]))
    def test_the_embedded_dataset_wins(self, kind, string):
        options = {"string": string, "embed": True}
        first = Run(kind, lambda: Dataset.range(2, 10), **options)
        first.take(3)
        first.save(self.prefix)
        second = Run(kind, lambda: Dataset.range(2, 8), **options)
        second.restore(self.prefix)
        second.save(self.prefix + "-again")
        self.assertEqual(second.take(), [5, 6, 7, 8, 9])
        without_dataset = Run("from_structure", None, **options)
        without_dataset.restore(self.prefix + "-again")
        self.assertEqual(without_dataset.take(), [5, 6, 7, 8, 9])
        unwilling = Run(kind, lambda: Dataset.range(2, 8), string=string)
        unwilling.restore(self.prefix)
        self.assertEqual(unwilling.take(), [5, 6, 7])
        if kind in ("initializable", "from_structure"):
            second.initialize()
            second.save(self.prefix)
            without_dataset.restore(self.prefix)
            self.assertEqual(without_dataset.take(), [2, 3, 4, 5, 6, 7])

    def test_an_embedded_shuffle_has_seeds_of_its_own(self):
        dataset = Dataset.range(9).shuffle(9, seed=1).repeat(3)
        first = iter(dataset)
        state = tce.serialize_iterator(first, embed_dataset=True)
        second = iter(Dataset.range(1))
        tce.deserialize_iterator(second, state, embed_dataset=True)
        pairs = [(int(a), int(b)) for a, b in zip(first, second, strict=True)]
        self.assertEqual(*zip(*pairs, strict=True))

    def test_in_a_function(self):
        iterator = iter(Dataset.range(5))
        state = tf.function(tce.serialize_iterator)(iterator)
        next(iterator)
        tf.function(lambda: tce.deserialize_iterator(iterator, state) and None)()
        self.assertEqual(int(next(iterator)), 0)

    def test_a_foreign_string(self):
        for state in (b"junk", tf.io.serialize_tensor(tf.constant(["a"]))):
            with self.assertRaises(tf.errors.InvalidArgumentError):
                tce.deserialize_iterator(iter(Dataset.range(1)), state)

    @util.parameterized.parameters("eager", "one_shot", "initializable")
    def test_a_changed_pipeline(self, kind):
        first = Run(kind, lambda: Dataset.range(6).shuffle(3, seed=1))
        first.take(2)
        first.save(self.prefix)
        changed = lambda: Dataset.range(6).shuffle(4, seed=1)  # noqa: E731
        second = Run(kind, changed)
        second.take(1)
        with self.assertRaisesRegex(
            tce.errors.PipelineChangedError, "shuffle: buffer_size was 3, is 4"
        ):
            second.restore(self.prefix)
        second.restore(self.prefix, on_pipeline_change="restart")
        self.assertEqual(second.take(), Run(kind, changed).take())

    @util.parameterized.parameters("eager", "initializable")
    def test_an_iterator_that_cannot_be_serialized(self, kind):
        run = Run(kind, lambda: Dataset.range(3).map(lambda _: tf.random.uniform([], seed=1)))
        with self.assertRaisesRegex(tf.errors.FailedPreconditionError, "ResumableDataset"):
            run.save(self.prefix)
        self.assertEqual(self.names(), [])

    def test_a_lost_shuffle_is_reported(self):
        options = tf.data.Options()
        options.autotune.enabled = False
        iterator = iter(Dataset.range(5).shuffle(5, seed=1).batch(3).repeat().with_options(options))
        saver = tce.Saver([iterator])
        with self.assertWarnsOnce("dropped the state of a finished shuffle"):
            for _ in range(2):
                next(iterator)
                saver.save(None, self.prefix)

    def test_a_failing_iterator_leaves_the_others_alone(self):
        good, bad, variable = iter(Dataset.range(5)), iter(self.records()), tf.Variable(1.0)
        saver = tce.Saver({"a": good, "b": bad, "0": variable})
        next(bad)
        saver.save(None, self.prefix)
        next(good), variable.assign(2.0), (self.dir / "records-0").unlink()
        with self.assertRaises(tf.errors.NotFoundError):
            saver.restore(None, self.prefix)
        self.assertEqual((int(next(good)), variable.numpy()), (1, 2))


if __name__ == "__main__":
    tf.test.main()
