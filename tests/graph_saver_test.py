"""A Saver sees what its graph holds, and an imported graph keeps its state to itself."""

import gc
import os
import unittest
import weakref

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

v1 = tf.compat.v1
D = tf.data.Dataset


def scaler(value=1.0, **options):
    weight = v1.get_variable("weight", initializer=value, **options)
    tf.multiply(weight, 1.0, name="out")
    return weight


def saved_iterator(dataset, name=None, **options):
    iterator = v1.data.make_initializable_iterator(dataset)
    saveable = tce.IteratorSaveable(iterator, name, **options)
    v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
    return iterator


class WholeGraphTest(util.TestCase):
    def save_twice(self, session, saver):
        session.run(v1.global_variables_initializer())
        for _ in range(2):
            saver.save(session, self.prefix)

    @util.parameterized.named_parameters(
        ("slots", lambda w: v1.train.AdamOptimizer().minimize(w * w), "made before .*weight/Adam"),
        (
            "one_shot",
            lambda w: v1.data.make_one_shot_iterator(D.range(3)).get_next(),
            "data of OneShotIterator starts over",
        ),
        ("dropout", lambda w: tf.nn.dropout(w * [1, 1], 0.5), "numbers of dropout/"),
        (
            "in_a_branch",
            lambda w: tf.cond(w > 0, lambda: tf.random.normal([], seed=1), lambda: 0.0),
            "numbers of cond",
        ),
        (
            "in_a_pipeline",
            lambda w: v1.data.make_initializable_iterator(
                D.range(3).map(lambda _: tf.random.normal([]))
            ),
            "numbers of MapDataset",
        ),
    )
    def test_the_first_save_says_what_is_lost(self, add, pattern):
        with self.graph_session() as session:
            weight = scaler()
            whole, listed = tce.Saver(), tce.Saver([weight])
            add(weight)
            with self.assertSilent():
                self.save_twice(session, listed)
            with self.assertWarnsOnce(pattern):
                self.save_twice(session, whole)

    @util.parameterized.parameters(False, True)
    def test_no_false_alarm(self, use_resource):
        with self.graph_session() as session:
            v1.get_variable("kernel", [2, 2], use_resource=use_resource)
            pretrained = v1.train.Saver()
            session.run(v1.global_variables_initializer())
            pretrained.save(session, self.prefix + "-old")
            v1.train.init_from_checkpoint(self.prefix + "-old", {"kernel": "kernel"})
            first = v1.Variable(tf.random.normal([2]), use_resource=use_resource)
            v1.train.AdamOptimizer().minimize(first * first)
            v1.Variable(tf.random.uniform([]), collections=[v1.GraphKeys.LOCAL_VARIABLES])
            v1.data.make_initializable_iterator(D.range(3)).get_next()
            one_shot = v1.data.make_one_shot_iterator(D.range(3).shuffle(3, 1))
            v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, tce.IteratorSaveable(one_shot))
            tf.random.stateless_normal([], [1, 2])
            with self.assertSilent():
                self.save_twice(session, tce.Saver())

    @util.parameterized.product(read=[0, 2, 6], read_after=[0, 1], prefetch=[0, 3])
    def test_an_initializer_right_after_a_restore(self, read, read_after, prefetch):
        with self.graph_session() as session:
            iterator = saved_iterator(D.range(6).shuffle(6, 1).prefetch(prefetch), "train")
            element, saver = iterator.get_next_as_optional().has_value(), tce.Saver()
            session.run(iterator.initializer)
            for _ in range(read):
                session.run(element)
            saver.restore(session, saver.save(session, self.prefix))
            for _ in range(read_after):
                session.run(element)
            session.run(iterator.initializer)
            is_dropped = read < 6 and not read_after
            with (
                self.assertWarnsOnce("initializer of train") if is_dropped else self.assertSilent()
            ):
                for _ in range(2):
                    saver.save(session, self.prefix)
                    session.run(iterator.initializer)

    @util.parameterized.parameters(tce.Saver, tce.Checkpoint)
    def test_an_iterator_that_is_not_initialized_is_named(self, cls):
        with self.graph_session() as session:
            train, held_out = (v1.data.make_initializable_iterator(D.range(3)) for _ in "ab")
            session.run(train.initializer)
            pattern = "iterator held_out. It is not initialized"
            with self.assertRaisesRegex(tf.errors.FailedPreconditionError, pattern):
                if cls is tce.Saver:
                    cls({"train": train, "held_out": held_out}).save(session, self.prefix)
                else:
                    cls(train=train, held_out=held_out).write(self.prefix)

    def test_the_advice_for_a_stateful_pipeline_works(self):
        def save(**options):
            with self.graph_session() as session:
                dataset = D.range(3).map(lambda x: tf.numpy_function(abs, [x], tf.int64))
                session.run(saved_iterator(dataset, **options).initializer)
                return tce.Saver().save(session, self.prefix)

        self.assertRaisesRegex(tce.errors.CheckpointError, 'external_state_policy="ignore"', save)
        self.assertTrue(tce.verify(save(external_state_policy="ignore")).ok)

    def test_a_graph_is_freed(self):
        with tf.Graph().as_default() as graph, v1.Session() as session:
            iterators = [saved_iterator(D.range(3), embed_dataset=embed) for embed in (False, True)]
            saver = tce.Saver()
            session.run([iterator.initializer for iterator in iterators])
            saver.restore(session, saver.save(session, self.prefix))
        reference = weakref.ref(graph)
        del graph, session, iterators, saver
        gc.collect(), gc.collect()
        self.assertIsNone(reference())

    def test_a_model_that_is_built_twice(self):
        def build(*shapes):
            for shape in shapes:
                with v1.variable_scope(None, "dense"):
                    v1.get_variable("kernel", shape)

        with self.graph_session() as session:
            build([2, 2], [2, 3])
            self.save_twice(session, tce.Saver())
        for added, is_twice in ([[2, 2], [2, 3]], True), ([[2, 3]], False):
            with self.graph_session() as session:
                build([2, 2], [2, 3], *added)
                with self.assertRaises(tce.errors.MismatchError) as caught:
                    tce.Saver().restore(session, self.prefix)
            self.assertEqual("built twice" in str(caught.exception), is_twice)

    @unittest.skipUnless(os.name == "posix", "It sets a limit on files' sizes.")
    def test_a_file_that_is_too_large_is_no_end_of_data(self):
        source = """
            import resource
            big, folder = tf.zeros([100_000]), sys.argv[1]

            def in_a_session():
                with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                    session.run(tf.Variable(tf.zeros([100_000])).initializer)
                    tce.Saver().save(session, folder + "/a")

            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
            for save in (
                in_a_session,
                lambda: tce.Checkpoint(v=tf.Variable(big)).save(folder + "/b"),
                lambda: tce.save_dataset(tf.data.Dataset.from_tensors(big), folder + "/c"),
            ):
                try:
                    save()
                except tf.errors.OpError as error:
                    print(isinstance(error, tf.errors.OutOfRangeError), "too large" in str(error))
        """
        self.assertEqual(util.script(source, self.dir).stdout.split(), ["False", "True"] * 3)

    def test_a_saveable_that_runs_out_of_data_is_no_end_of_data(self):
        spec = tce.SaveSpec(iter(D.range(0)).get_next, "", "next", tf.int64)
        with self.assertRaises(tce.errors.CheckpointError) as caught:
            tce.Saver([tce.SaveableObject(None, [spec], "next")]).save(None, self.prefix)
        self.assertNotIsInstance(caught.exception, tf.errors.OutOfRangeError)

    def test_a_save_in_a_function_says_so(self):
        weight = tf.Variable(1.0)
        manager = tce.CheckpointManager(tce.Checkpoint(w=weight), self.dir, 1)
        saver = tce.Saver([weight])
        for save in (lambda: manager.save(), lambda: saver.save(None, self.prefix)):
            with self.assertRaisesRegex(RuntimeError, "save cannot be called from a function"):
                tf.function(save, autograph=False)()

    def test_a_step_counter_that_cannot_move(self):
        accumulating = tf.keras.optimizers.SGD(gradient_accumulation_steps=2)
        for counter in (accumulating.iterations, 0, tf.Variable(0).numpy()):
            with self.assertRaisesRegex(ValueError, "step_counter must be a variable"):
                tce.CheckpointManager(tce.Checkpoint(), self.dir, 1, None, "m", counter, 4)
        with self.graph_session():
            tce.CheckpointManager(tce.Checkpoint(), self.dir, 1, None, "m", tf.Variable(0) + 1, 4)


class ImportTest(util.TestCase):
    def test_a_proto_another_suffix_and_text(self):
        with self.graph_session() as session:
            session.run(tf.Variable(2.0).initializer)
            saver = tce.Saver()
            path = saver.save(session, self.prefix, meta_graph_suffix="graph")
            proto = saver.export_meta_graph(self.dir / "m.pbtxt", as_text=True)
        for source in (proto, f"{path}.graph", self.dir / "m.pbtxt"):
            with self.graph_session() as session:
                tce.import_meta_graph(source).restore(session, path)
                self.assertEqual(session.run(tf.compat.v1.global_variables()), [2])
        with self.graph_session(), self.assertRaisesRegex(OSError, "no meta graph at .*ckpt.meta"):
            tce.import_meta_graph(path)

    def saved(self, name, value, **options):
        with self.graph_session() as session:
            session.run(scaler(value, **options).initializer)
            return tce.Saver().save(session, self.dir / name)

    @util.parameterized.parameters(False, True)
    def test_scopes_keep_models_apart(self, use_resource):
        paths = [self.saved(f"m{n}", float(n), use_resource=use_resource) for n in (1, 2, 3)]
        with self.graph_session() as session, self.assertSilent():
            savers = [tce.import_meta_graph(path, import_scope="a") for path in paths[:2]]
            with v1.name_scope("b"):
                savers.append(tce.import_meta_graph(paths[2]))
            session.run(scaler(4.0, use_resource=use_resource).initializer)
            for saver, path in zip(savers, paths, strict=True):
                saver.restore(session, path)
            self.assertEqual(
                session.run(["a/out:0", "a_1/out:0", "b/out:0", "out:0"]), [1, 2, 3, 4]
            )

    @util.parameterized.parameters(False, True)
    def test_an_import_over_the_model_is_refused(self, use_resource):
        path = self.saved("m", 7.0, use_resource=use_resource)
        with self.graph_session() as session:
            scaler(0.0, use_resource=use_resource)
            count = len(session.graph.get_operations())
            with self.assertRaisesRegex(ValueError, "has weight already.*tce.Saver\\(\\).restore"):
                tce.import_meta_graph(path)
            self.assertLen(session.graph.get_operations(), count)
            tce.Saver().restore(session, path)
            self.assertEqual(session.run("out:0"), 7)

    def test_a_python_function_is_named(self):
        with self.graph_session() as session:
            tf.numpy_function(abs, [scaler()], tf.float32, name="size")
            session.run(v1.global_variables_initializer())
            tce.Saver().save(session, self.prefix)
        with self.graph_session(), self.assertWarnsOnce("Python functions, at size"):
            tce.import_meta_graph(self.prefix)

    @util.parameterized.product(scope=["", "old/"], name=[None, "train"], sharded=[False, True])
    def test_a_new_saver_has_the_tables_and_iterators(self, scope, name, sharded):
        with self.graph_session() as session:
            table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1, name="ids")
            iterator = saved_iterator(D.range(9), name)
            tf.identity(table.lookup(tf.constant("ant")) + iterator.get_next(), "sum")
            saver = tce.Saver(sharded=sharded)
            session.run([table.insert("ant", tf.constant(50, tf.int64)), iterator.initializer])
            saver.save(session, self.prefix)
        with self.graph_session() as session:
            tce.import_meta_graph(self.prefix, import_scope=scope[:-1]).restore(
                session, self.prefix
            )
            self.assertEqual(session.run(f"{scope}sum:0"), 50)
            path = tce.Saver().save(session, self.prefix + "-tuned")
        with self.graph_session() as session:
            tce.import_meta_graph(path).restore(session, path)
            self.assertEqual(session.run(f"{scope}sum:0"), 51)

    def test_a_saveable_without_its_code_is_named(self):
        class Custom(tce.SaveableObject):
            def restore(self, restored_tensors, restored_shapes):
                return tf.no_op()

        with self.graph_session() as session:
            custom = Custom(None, [tce.SaveSpec(tf.constant(1), "", "mine")], "mine")
            v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, custom)
            tce.Saver().save(session, self.prefix)
        with self.graph_session() as session:
            tce.import_meta_graph(self.prefix).save(session, self.prefix)
            self.assertRaisesRegex(ValueError, "cannot save mine", tce.Saver)


if __name__ == "__main__":
    tf.test.main()
