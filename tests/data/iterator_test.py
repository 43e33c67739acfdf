"""Iterators of every kind, through a saveable and through a string."""

import functools
import gc
import itertools
import weakref

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import pipelines, util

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
        with self.assertRaisesRegex(tf.errors.FailedPreconditionError, "tce.reproducible"):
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

    @util.parameterized.parameters("eager", "one_shot", "initializable")
    def test_a_string_is_compared_too(self, kind):
        def make(cycle):
            return lambda: Dataset.range(6).interleave(Dataset.range, cycle)

        first, same, other = (Run(kind, make(cycle), string=True) for cycle in (4, 4, 2))
        first.take(3)
        with self.assertSilent():
            first.save(self.prefix), same.restore(self.prefix)
        self.assertEqual(same.take(), first.take())
        error = tce.errors.PipelineChangedError if kind == "eager" else tf.errors.OpError
        with self.assertRaisesRegex(error, "(?s)cycle_length was 4, is 2.*Build the pipeline"):
            other.restore(self.prefix)
        self.assertLen(other.take(), 15)

    @util.parameterized.parameters("eager", "initializable")
    def test_a_string_warns_of_a_lost_shuffle(self, kind):
        options = tf.data.Options()
        options.autotune.enabled = False
        run = Run(
            kind,
            lambda: Dataset.range(5).shuffle(5, 1).batch(3).repeat().with_options(options),
            string=True,
        )
        run.take(2)
        for method in (run.save, run.restore):
            with self.assertWarnsOnce("dropped the state of a finished shuffle"):
                method(self.prefix)

    @util.parameterized.parameters(itertools.product(KINDS, [False, True], [False, True]))
    def test_a_csv_header_is_refused(self, kind, string, embed):
        def make():
            rows = Dataset.from_tensors(str(self.dir / "a.csv")).flat_map(
                lambda path: tf.data.experimental.CsvDataset(path, [tf.int64], header=True)
            )
            return rows.map(lambda n: n)

        (self.dir / "a.csv").write_text("n\n1\n2\n")
        run = Run(kind, make, string=string, embed=embed)
        with self.assertRaisesRegex(tf.errors.OpError, "CSV file with a header"):
            run.save(self.prefix)
        self.assertEqual((run.take(), self.names()), ([1, 2], ["a.csv"]))

    def test_a_state_from_inside_a_csv_file_with_a_header(self):
        pipelines.make_files(self.dir)
        for count in (1, 7):
            saved, live = (iter(pipelines.csv(self.dir)) for _ in "ab")
            list(itertools.islice(saved, count))
            read = functools.partial(tce.Checkpoint(it=live).read, self.prefix)
            tf.train.Checkpoint(it=saved).write(self.prefix)
            if count == 1:
                self.assertRaisesRegex(tce.errors.PipelineChangedError, "with a header", read)
            else:
                read()
            self.assertLen(list(live), 6 if count == 1 else 0)

    @util.parameterized.parameters(
        lambda n: Dataset.range(99).shuffle(10 * n, 1),
        lambda n: (
            Dataset.range(9).flat_map(lambda _: Dataset.range(99).window(n)).flat_map(lambda w: w)
        ),
        lambda n: Dataset.range(99).window(n + 1).flat_map(lambda window: window),
        lambda n: Dataset.range(99).skip(0) if n > 1 else Dataset.range(99),
    )
    def test_ignore_is_not_for_a_state_that_cannot_load(self, make):
        saved, live = iter(make(1)), iter(make(5))
        list(itertools.islice(saved, 25))
        path = tce.Saver([saved]).save(None, self.prefix)
        for policy in ("error", "ignore"):
            with self.assertRaises(tce.errors.PipelineChangedError) as caught:
                tce.Saver([live]).restore(None, path, on_pipeline_change=policy)
            self.assertNotIn('"ignore"', str(caught.exception))
        saved, live = tce.ResumableDataset(make(1)), tce.ResumableDataset(make(5))
        list(itertools.islice(saved, 25))
        path = tce.Saver([saved]).save(None, self.prefix)
        tce.Saver([live]).restore(None, path, on_pipeline_change="ignore")
        self.assertEqual(list(map(int, live)), list(map(int, make(5)))[25:])

    def test_a_dataset_is_freed(self):
        dataset = Dataset.range(9).shuffle(9, 1)
        for embed in (False, True):
            saveable = tce.IteratorSaveable(iter(dataset), embed_dataset=embed)
            tce.Saver([saveable]).restore(None, tce.Saver([saveable]).save(None, self.prefix))
        tce.Checkpoint(data=tce.ResumableDataset(dataset)).write(self.prefix)
        reference = weakref.ref(dataset)
        del dataset, saveable
        gc.collect()
        self.assertIsNone(reference())

    @util.parameterized.named_parameters(
        util.table(((name, name) for name in pipelines.DATASETS), fast_step=12)
    )
    def test_every_pipeline_is_exact_or_says_so(self, name):
        pipelines.make_files(self.dir)
        make = functools.partial(pipelines.DATASETS[name], self.dir)
        expected = list(map(pipelines.plain, make()))

        def by_saver(saved, live):
            tce.Saver([live]).restore(None, tce.Saver([saved]).save(None, self.prefix))

        def by_checkpoint(saved, live):
            tce.Checkpoint(it=live).read(tce.Checkpoint(it=saved).write(self.prefix))

        def by_string(saved, live):
            tce.deserialize_iterator(live, tce.serialize_iterator(saved))

        ways = itertools.cycle([by_saver, by_checkpoint, by_string])
        for position, move in zip(range(max(3, len(expected) + 1)), ways, strict=False):
            saved, live = iter(make()), iter(make())
            list(itertools.islice(saved, position))
            with self.warnings() as said:
                try:
                    move(saved, live)
                except tce.errors.CheckpointError as error:
                    said.append(str(error))
            if name not in pipelines.NOT_FOR_BARE_ITERATORS:
                self.assertEqual(said, [])
            if not said:
                self.assertEqual(list(map(pipelines.plain, live)), expected[position:])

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
