"""Saver against stock's: the same programs through both, each reading the other's files."""

import contextlib
import itertools
import os
import time

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

v1 = tf.compat.v1
SAVERS = (v1.train.Saver, tce.Saver)


def build_everything(fill):
    """Reference, resource and partitioned variables on two devices, and a table."""
    constant = v1.constant_initializer(fill)
    found = [v1.get_variable("ref", [2, 3], initializer=constant, use_resource=False)]
    with tf.device("/cpu:1"):
        found.append(v1.get_variable("scope/res", [4], initializer=constant, use_resource=True))
    partitioner = v1.fixed_size_partitioner(2 if fill else 3)
    parts = v1.get_variable("parts", [6, 2], initializer=constant, partitioner=partitioner)
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0, name="table")
    keys = tf.constant([7], tf.int64)
    setup = [v1.global_variables_initializer(), table.insert(keys, [float(fill)]) if fill else []]
    return setup, [*found, tf.convert_to_tensor(parts), table.lookup(keys)]


class DifferentialTest(util.TestCase):
    def test_another_state_file_with_absolute_paths(self):
        texts = []
        for cls in (tf.compat.v1.train.Saver, tce.Saver):
            saver = cls({"v": tf.Variable(1.0)}, max_to_keep=2, save_relative_paths=False)
            for step in range(3):
                saver.save(None, str(self.dir / cls.__module__ / "m"), step, "other")
            text = (self.dir / cls.__module__ / "other").read_text()
            texts.append((text.replace(cls.__module__, ""), self.names(self.dir / cls.__module__)))
        self.assertEqual(*texts)
        self.assertEndsWith(tce.latest_checkpoint(self.dir / cls.__module__, "other"), "m-2")

    @util.parameterized.parameters(
        {},
        {"sharded": True},
        {"reshape": True},
        {"restore_sequentially": True},
        {"pad_step_number": True, "name": "mine"},
        {"write_version": v1.train.SaverDef.V1},
        {"write_version": v1.train.SaverDef.V1, "sharded": True},
    )
    def test_graph_files_are_interchangeable(self, **options):
        written = []
        for number, saver in enumerate(SAVERS):
            folder = self.dir / str(number)
            folder.mkdir()
            with self.graph_session() as session:
                session.run(build_everything(5)[0])
                step = v1.train.create_global_step()
                session.run(step.assign(12))
                written.append(saver(**options).save(session, str(folder / "m"), step))
        self.assertEqual(self.names(self.dir / "0"), self.names(self.dir / "1"))
        self.assertEqual(*map(os.path.basename, written))
        self.assertEqual(*map(util.keys, written))
        self.assertTrue(tce.verify(self.dir / "0").ok)
        for saver, path in itertools.product(SAVERS, written):
            with self.graph_session() as session:
                _, values = build_everything(0)
                saver(**options).restore(session, path)
                for value in session.run(values):
                    self.assertAllEqual(value, np.full_like(value, 5))

    @util.parameterized.parameters({}, {"reshape": True}, {"write_version": v1.train.SaverDef.V1})
    def test_eager_files_are_interchangeable(self, **options):
        for writer, reader in itertools.product(SAVERS, SAVERS):
            variable = tf.Variable([1.0, 2.0], name="v")
            table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0, name="t")
            table.insert(["a", "b"], tf.constant([3, 4], tf.int64))
            path = writer({"v": variable, "t": table}, **options).save(None, self.prefix, 3)
            self.assertEqual(util.keys(path), ["t-keys", "t-values", "v"])
            variable.assign([0.0, 0.0])
            table.remove(tf.constant(["a"]))
            reader({"v": variable, "t": table}, **options).restore(None, path)
            self.assertAllEqual(variable, [1, 2])
            self.assertAllEqual(table.lookup(tf.constant(["a", "b"])), [3, 4])

    @util.parameterized.parameters(
        {"max_to_keep": 2},
        {"max_to_keep": None},
        {"max_to_keep": 0},
        {"max_to_keep": 1, "keep_checkpoint_every_n_hours": 1e-9},
    )
    def test_retention_matches(self, **options):
        rng = np.random.default_rng(0)
        steps = rng.integers(0, 5, 12).tolist()
        histories = []
        for number, cls in enumerate(SAVERS):
            folder, history = self.dir / str(number), []
            with self.graph_session() as session:
                session.run(v1.Variable(1.0).initializer)
                saver = cls(save_relative_paths=True, **options)
                for step in steps:
                    saver.save(session, str(folder / "m"), step)
                    kept = [os.path.basename(path) for path in saver.last_checkpoints]
                    history.append((self.names(folder), kept, (folder / "checkpoint").read_text()))
            histories.append(history)
        self.assertEqual(*histories)

    @util.parameterized.parameters(*SAVERS)
    def test_errors_keep_their_types_and_phrases(self, cls):
        with self.graph_session() as session:
            with self.assertRaisesRegex(ValueError, "No variables to save"):
                cls()
            self.assertIsNone(cls(allow_empty=True).save(session, self.prefix))
            variable = v1.Variable([1.0], name="v", use_resource=False)
            session.run(variable.initializer)
            with self.assertRaisesRegex(ValueError, "same saveable will be restored with two"):
                cls({"a": variable, "b": variable})
            with self.assertRaisesRegex(RuntimeError, "build"):
                cls(defer_build=True).save(session, self.prefix)
            saver = cls()
            with self.assertRaisesRegex(TypeError, "must be a Session"):
                saver.save(None, self.prefix)
            with self.assertRaisesRegex(ValueError, "collides with"):
                saver.save(session, str(self.dir / "checkpoint"))
            with self.assertRaisesRegex(ValueError, "when it is None"):
                saver.restore(session, None)
            with self.assertRaisesRegex(ValueError, "not a valid checkpoint"):
                saver.restore(session, str(self.dir / "nothing"))
            path = saver.save(session, self.prefix)
            with self.assertRaisesRegex(tf.errors.NotFoundError, "graph key that is missing"):
                cls({"other": variable}).restore(session, path)
            for other in ([1.0, 2.0], [1]):
                with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "a mismatch between"):
                    cls({"v": v1.Variable(other, use_resource=False)}).restore(session, path)

    @util.parameterized.parameters(itertools.product(SAVERS, [None, "scope"]))
    def test_meta_graph(self, cls, scope):
        with self.graph_session() as session:
            session.run(build_everything(5)[0])
            path = cls(sharded=True).save(session, self.prefix)
        for load in (v1.train.import_meta_graph, tce.import_meta_graph):
            with self.graph_session() as session:
                saver = load(path + ".meta", import_scope=scope)
                saver.restore(session, path)
                self.assertAllEqual(session.run(v1.global_variables()[1]), [5] * 4)
                saver.save(session, self.prefix + "-again")
        self.assertIsInstance(saver, tce.Saver)

    def test_tables_in_a_list(self):
        static = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
        first, second = (
            tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0) for _ in "ab"
        )
        path = tce.Saver([static, first, tf.Variable(1, name="v")]).save(None, self.prefix)
        self.assertEqual(util.keys(path), ["-keys", "-values", "v"])
        with self.assertRaisesRegex(ValueError, "same name"):
            tce.Saver([first, second]).save(None, self.prefix)

    def test_saver_def_and_defer_build(self):
        with self.graph_session() as session:
            deferred = tce.Saver(defer_build=True)
            variable = v1.Variable(3.0)
            deferred.build()
            session.run(variable.initializer)
            path = deferred.save(session, self.dir / "m")
            session.run(variable.assign(0.0))
            tce.Saver(saver_def=deferred.as_saver_def()).restore(session, os.fsencode(path))
            self.assertEqual(session.run(variable), 3)

    def test_monitored_training_session(self):
        for expected in (3, 6):
            with tf.Graph().as_default():
                step = v1.train.get_or_create_global_step()
                iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.range(100))
                v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, tce.IteratorSaveable(iterator))
                train = [step.assign_add(1), iterator.get_next()]
                scaffold = v1.train.Scaffold(saver=tce.Saver(sharded=True, max_to_keep=2))
                hook = v1.train.CheckpointSaverHook(str(self.dir), save_steps=1, scaffold=scaffold)
                with v1.train.MonitoredTrainingSession(
                    checkpoint_dir=str(self.dir),
                    scaffold=scaffold,
                    hooks=[hook],
                    save_checkpoint_secs=None,
                    save_summaries_steps=None,
                    save_summaries_secs=None,
                    log_step_count_steps=None,
                ) as session:
                    last = [session.run(train) for _ in range(3)][-1]
            self.assertEqual(last, [expected, expected - 1])
        self.assertLen([name for name in self.names() if name.endswith(".index")], 2)

    def test_reads_object_based_checkpoints(self):
        path = tf.train.Checkpoint(a=tf.Variable(4.0, name="v")).save(self.prefix)
        variable = tf.Variable(0.0, name="v")
        tce.Saver([variable]).restore(None, path)
        self.assertEqual(variable.numpy(), 4)
        with self.graph_session() as session:
            variable = v1.Variable(0.0, name="v")
            tce.Saver().restore(session, path)
            self.assertEqual(session.run(variable), 4)

    def test_refuses_to_guess_between_equal_names(self):
        twins = {key: tf.Variable(1.0, name="v") for key in "ab"}
        path = tf.train.Checkpoint(**twins).save(self.prefix)
        with self.assertRaisesRegex(tce.errors.MismatchError, "several variables"):
            tce.Saver([twins["a"]]).restore(None, path)

    def test_reshape(self):
        path = tce.Saver({"v": tf.Variable([[1, 2], [3, 4]])}).save(None, self.prefix)
        flat = tf.Variable([0] * 4)
        tce.Saver({"v": flat}, reshape=True).restore(None, path)
        self.assertAllEqual(flat, [1, 2, 3, 4])
        with self.graph_session() as session:
            flat = v1.Variable([0] * 4)
            tce.Saver({"v": flat}, reshape=True).restore(session, path)
            self.assertAllEqual(session.run(flat), [1, 2, 3, 4])
            with self.assertRaisesRegex(tce.errors.MismatchError, "shape"):
                tce.Saver({"v": v1.Variable([0] * 5)}, reshape=True).restore(session, path)


def make_model():
    tf.keras.backend.clear_session()  # As a new process would, it numbers layers from the start.
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [layers.Input([3]), layers.Dense(4), layers.Dropout(0.5), layers.Dense(2)]
    )


class WhereStockFailsTest(util.TestCase):
    def test_eager_sharded(self):
        large = [tf.Variable(tf.fill([10 << 20], float(n)), name=f"v{n}") for n in range(2)]
        path = tce.Saver(large, sharded=True).save(None, self.prefix)
        self.assertIn("ckpt.data-00001-of-00002", self.names())
        large[1].assign(large[0])
        v1.train.Saver(large).restore(None, path)
        self.assertEqual(large[1][-1].numpy(), 1)
        tce.Saver(large).save(None, self.prefix)
        self.assertEqual(self.names(), ["checkpoint", "ckpt.data-00000-of-00001", "ckpt.index"])

    def test_keras_variables(self):
        first = make_model()
        path = tce.Saver(first.variables).save(None, self.prefix)
        self.assertLen(util.keys(path), 5)
        second = make_model()
        tce.Saver(second.variables).restore(None, path)
        self.assertSameValues(first.variables, second.variables)
        with self.assertRaisesRegex(ValueError, "same name: .*dense/bias"):
            tce.Saver(first.weights + second.weights).save(None, self.prefix)

    def test_random_edits_of_the_var_list_match_a_new_saver(self):
        rng, var_list = np.random.default_rng(0), {"a": tf.Variable(0.0)}
        saver = tce.Saver(var_list)
        for _ in range(40):
            name, edit = rng.choice(list("bcd")), rng.integers(4)
            if edit == 0:
                var_list.pop(name, None)
            elif edit == 1 and name in var_list:
                var_list[name + "2"] = var_list.pop(name)
            elif edit == 2:
                var_list["a"].assign_add(1)
            else:
                var_list[name] = tf.Variable(rng.random())
            paths = [
                s.save(None, self.dir / n) for s, n in ((saver, "x"), (tce.Saver(var_list), "y"))
            ]
            self.assertEqual(util.command("diff", *paths).out, "identical\n")

    def test_objects_are_saved_whole(self):
        def make(seed, built=True):
            model, optimizer = make_model(), tf.keras.optimizers.Adam()
            if built:
                weights = model.trainable_variables
                optimizer.apply_gradients([(tf.ones_like(w) * seed, w) for w in weights])
            generator = tf.random.Generator.from_seed(seed)
            saver = tce.Saver({"model": model, "optimizer": optimizer, "generator": generator})
            return saver, [*model.variables, *optimizer.variables, generator.state]

        (first, saved), (second, restored) = make(1), make(2)
        second.restore(None, first.save(None, self.prefix))
        self.assertSameValues(saved, restored)
        with self.assertRaisesRegex(tce.errors.MismatchError, "Build the model or optimizer"):
            make(3, built=False)[0].restore(None, self.prefix)
        with self.assertRaisesRegex(ValueError, "Pass a dict"):
            tce.Saver([make_model()]).save(None, self.prefix)

    def test_one_error_lists_every_mismatch_and_nothing_is_assigned(self):
        saved = {"a": [1.0], "layer/weights": [1.0], "old/b": [1.0], "shape": [1.0], "type": [1]}
        path = tce.Saver({k: tf.Variable(v) for k, v in saved.items()}).save(None, self.prefix)
        wanted = {"a": [0.0], "layer/kernel": [0.0], "b": [0.0], "shape": [0.0] * 2, "type": [0.0]}

        def check(session):
            variables = {key: tf.Variable(value) for key, value in wanted.items()}
            self.evaluate([variable.initializer for variable in variables.values()])
            with self.assertRaises(tce.errors.MismatchError) as caught:
                tce.Saver(variables).restore(session, path)
            for part in ("layer/weights", "old/b", r"shape has shape \(1,\)", "type is int32"):
                self.assertRegex(str(caught.exception), part)
            self.assertAllEqual(self.evaluate(variables["a"]), [0])

        check(None)
        with self.graph_session() as session:
            check(session)

    @util.parameterized.product(eager=[True, False], dense=[True, False], reshape=[True, False])
    def test_a_table_of_another_shape_assigns_nothing(self, eager, dense, reshape):
        def make(key, value):
            if not dense:
                return tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, value)
            return tf.lookup.experimental.DenseHashTable(
                tf.int32, tf.int32, value, key - 8, key - 9
            )

        one, pair, triple = np.int32(1), np.int32([1, 2]), np.int32([1, 2, 3])
        forms = [(one, one), (one, pair), (one, triple), *[(pair, pair)] * dense]
        for saved, live in itertools.product(forms, forms):
            with contextlib.nullcontext() if eager else self.graph_session() as session:
                run = (lambda value: value) if eager else session.run
                old, new = [{"a": make(one, one), "b": make(*form)} for form in (saved, live)]
                run(
                    [old["a"].insert([one], [one]), old["b"].insert(saved[0][None], saved[1][None])]
                )
                path = tce.Saver(old).save(session, self.prefix, write_meta_graph=False)
                reader = tce.Saver(new, reshape=reshape)
                if saved is live:
                    reader.restore(session, path)
                else:
                    with self.assertRaisesRegex(tce.errors.MismatchError, r"b-\w+ has shape"):
                        reader.restore(session, path)
                self.assertAllEqual([run(new[name].size()) for name in "ab"], [saved is live] * 2)

    def test_damage_in_one_shard_assigns_nothing(self):
        with self.graph_session() as session:
            setup, values = build_everything(5)
            session.run(setup)
            saver = tce.Saver(sharded=True)
            saver.save(session, self.prefix)
            session.run(values[0].assign(tf.zeros([2, 3])))
            util.flip(sorted(self.dir.glob("*.data-*"))[-1])
            with self.assertRaisesRegex(tce.errors.CorruptCheckpointError, "Lost: scope/res"):
                saver.restore(session, self.prefix)
            self.assertAllEqual(session.run(values[0]), np.zeros([2, 3]))

    def test_adopt_existing_carries_the_limit_across_restarts(self):
        variables = {"v": tf.Variable(1.0)}
        saver = tce.Saver(variables, max_to_keep=4)
        for step in range(4):
            saver.save(None, self.prefix, step)
        saver.save(None, self.prefix, 99, write_state=False)
        tce.Saver(variables, max_to_keep=2, adopt_existing=True).save(None, self.prefix, 4)
        indexes = [name for name in self.names() if name.endswith(".index")]
        self.assertEqual(indexes, ["ckpt-3.index", "ckpt-4.index", "ckpt-99.index"])
        tce.Saver(variables, max_to_keep=1).save(None, self.prefix, 5)
        self.assertIn("ckpt-3.index", self.names())

    def test_a_prefix_spelled_two_ways_is_not_pruned_as_its_own_elder(self):
        saver = tce.Saver({"v": tf.Variable(1.0)}, max_to_keep=1)
        saver.save(None, self.prefix)
        saver.save(None, os.path.relpath(self.prefix))
        self.assertTrue(tce.verify(self.prefix).ok)

    def test_recovered_checkpoints_are_pruned_by_their_age(self):
        saver = tce.Saver({"v": tf.Variable(1.0)}, max_to_keep=1)
        old = saver.save(None, self.dir / "run[1]" / "m", 1)
        saver.recover_last_checkpoints([old, "gone"])
        self.assertEqual(saver.last_checkpoints, [old])
        self.assertLess(saver._last_checkpoints[0][1], time.time() + 1)
        saver.save(None, self.dir / "run[1]" / "m", 2)
        self.assertNotIn("m-1.index", self.names(self.dir / "run[1]"))

    def test_import_lists_every_missing_op(self):
        meta_graph = v1.MetaGraphDef()
        for op in ("GatherTreeOfOld", "NoOp", "ContribThing"):
            meta_graph.graph_def.node.add(name=op, op=op)
        (self.dir / "m.meta").write_bytes(meta_graph.SerializeToString())
        pattern = "ContribThing, GatherTreeOfOld.*weights are still readable"
        with tf.Graph().as_default(), self.assertRaisesRegex(tf.errors.NotFoundError, pattern):
            tce.import_meta_graph(self.dir / "m.meta")


if __name__ == "__main__":
    tf.test.main()
