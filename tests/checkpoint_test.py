"""Checkpoint: a drop-in that leaves nothing out, and checks before it assigns."""

import collections
import copy
import gc
import itertools
import random
import shutil
import weakref

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

keras, layers = tf.keras, tf.keras.layers
v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
BOTH = (tf.train.Checkpoint, tce.Checkpoint)


class Collections(keras.Model):
    def __init__(self):
        super().__init__()
        self.listed = [layers.Dense(4), [layers.Dropout(0.5), layers.BatchNormalization()]]
        self.named = {"a": layers.Dense(4), 7: (layers.Dense(4),)}

    def call(self, x):
        for layer in [*tf.nest.flatten(list(self.listed)), self.named["a"], *self.named[7]]:
            x = layer(x)
        return x


class Late(layers.Layer):
    """Makes everything in `build`."""

    def build(self, shape):
        self.parts = [layers.Dense(4), layers.Dropout(0.5)]
        self.scales = {"s": self.add_weight(shape=[4], initializer="random_normal")}
        self.add_weight(shape=[], initializer="random_normal")
        self.seed = keras.random.SeedGenerator()

    def call(self, x):
        x = self.parts[1](self.parts[0](x)) * self.scales["s"] + self._trainable_variables[1]
        return x + keras.random.normal([4], seed=self.seed)


class Outer(keras.Model):
    def __init__(self):
        super().__init__()
        self.late = Late()

    def call(self, x):
        return self.late(x)


def functional():
    shared, x = layers.Dense(4), keras.Input([3, 4])
    return keras.Model(x, layers.Add()([shared(x), shared(layers.Dropout(0.5)(x))]))


MODELS = {
    "sequential": lambda: keras.Sequential([layers.Dense(4), layers.Dropout(0.5), layers.LSTM(2)]),
    "functional": functional,
    "collections": Collections,
    "late": Late,
    "late_inside": Outer,
    "stacked": lambda: layers.RNN([layers.LSTMCell(3, dropout=0.5), layers.GRUCell(2)]),
    "bidirectional": lambda: layers.Bidirectional(layers.GRU(2, dropout=0.5)),
    "stateful": lambda: layers.LSTM(2, stateful=True),
    "mixed_precision": lambda: keras.Sequential([layers.Dense(4, dtype="mixed_float16")]),
}


class Run:
    def __init__(self, name, traced=False):
        self.model = MODELS[name]()
        self.optimizer = keras.optimizers.Adam(0.1)
        if name == "mixed_precision":
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer, 2.0)
        self.checkpoint = tce.Checkpoint(model=self.model, optimizer=self.optimizer)
        self.step = tf.function(self._step) if traced else self._step

    def _step(self):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.cast(self.model(X, training=True), tf.float32) ** 2)
        weights = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    @property
    def variables(self):
        return self.model.variables + self.optimizer.variables


class CompletenessTest(util.TestCase):
    @util.parameterized.parameters(
        util.table(itertools.product(MODELS, ["built", "later", "later_traced"]), fast_step=4)
    )
    def test_training_goes_on_bit_for_bit(self, name, when):
        first, second = (Run(name, when == "later_traced") for _ in range(2))
        first.step(), first.step()
        path = first.checkpoint.save(self.prefix)
        if when == "built":
            second.step()
        with self.warnings() as warnings:
            status = second.checkpoint.restore(path, strict=True)
            shutil.rmtree(self.dir)  # Values that wait have been read.
            first.step(), second.step()
        status.assert_consumed()
        self.assertEqual(warnings, [])
        self.assertSameValues(first.variables, second.variables)
        self.assertFalse(
            [layer for layer in second.model._flatten_layers() if "_post_build" in vars(layer)]
        )

    @util.parameterized.parameters(*MODELS)
    def test_keys_are_stable(self, name):
        first, second = Run(name), Run(name)
        first.step(), second.step()
        alone = util.keys(tce.Checkpoint(model=first.model).write(self.prefix))
        beside = util.keys(second.checkpoint.write(self.prefix))
        self.assertEqual(alone, [key for key in beside if not key.startswith("optimizer/")])
        self.assertGreaterEqual(len(alone) - 1, len(first.model.variables))

    def test_saving_leaves_the_model_as_it_was(self):
        model = MODELS["sequential"]()
        model.compile("adam", "mse", metrics=["mae"])
        model.fit(X, X[:, 0, :2], verbose=0)
        stock_keys = util.keys(tf.train.Checkpoint(model=model).write(self.prefix))
        checkpoint = tce.Checkpoint(model=model)
        checkpoint.read(self.prefix, strict=True).assert_consumed()
        checkpoint.read(checkpoint.write(self.prefix), strict=True).assert_consumed()
        self.assertEqual(util.keys(tf.train.Checkpoint(model=model).write(self.prefix)), stock_keys)
        model.save(self.dir / "m.keras")
        model.export(str(self.dir / "export"), verbose=False)
        self.assertAllClose(keras.models.load_model(self.dir / "m.keras")(X), model(X))

    @util.parameterized.parameters(False, True)
    def test_other_state_is_captured_at_the_call(self, in_background):
        class Text(tf.train.experimental.PythonState):
            text = "first"

            def serialize(self):
                return self.text

            def deserialize(self, value):
                self.text = value.decode()

        one = tf.constant([1], tf.int64)
        module = tf.Module()
        module.tables = [
            tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2),
            tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0),
        ]
        module.text, module.generator = Text(), tf.random.Generator.from_seed(1)
        module.metric, module.seeds = keras.metrics.Sum(), [keras.random.SeedGenerator(1)]
        module.queue = collections.deque([tf.Variable(1)])
        module.iterators = [
            iter(tf.data.Dataset.range(9)),
            tf.data.Dataset.range(9).as_numpy_iterator(),
        ]
        module.embedding = tf.Variable(tf.zeros([1 << 16]))

        def advance():
            for table in module.tables:
                table.insert(one, table.lookup(one) + 1)
            module.text.text += "!"
            module.metric.update_state(1)
            module.embedding.scatter_add(tf.IndexedSlices([1.0], [0]))
            parts = [table.lookup(one) for table in module.tables]
            parts += [module.generator.normal([]), module.metric.result(), module.seeds[0].next()]
            parts += [
                module.queue[0].assign_add(1),
                *map(next, module.iterators),
                module.embedding[0],
            ]
            return [module.text.text, *(np.asarray(part).tolist() for part in parts)]

        advance()
        checkpoint = tce.Checkpoint(module)
        with util.writes_held(in_background):
            path = checkpoint.save(
                self.prefix, tf.train.CheckpointOptions(enable_async=in_background)
            )
            expected = advance()
        checkpoint.restore(path, strict=True).assert_consumed()
        self.assertEqual(advance(), expected)

    def test_a_set_of_layers_inside_a_module(self):
        def make():
            members = [layers.Dense(4) for _ in range(12)]
            for member in members:
                member(X)
            module = tf.Module()
            module.inner = {"layers": [type("Holder", (layers.Layer,), {})()]}
            module.inner["layers"][0].members = set(members)
            return tce.Checkpoint(module), [member.kernel for member in members]

        (first, saved), (second, restored) = make(), make()
        second.read(first.write(self.prefix), strict=True)
        self.assertSameValues(saved, restored)

    def test_what_cannot_be_saved_gives_its_path(self):
        module = tf.Module()
        module.inner = tf.Module()
        module.inner.bad = {tf.Variable(1.0).ref(): tf.Variable(1.0)}
        with self.assertRaisesRegex(ValueError, "Cannot save m/inner/bad"):
            tce.Checkpoint(m=module).save(self.prefix)
        del module.inner.bad
        module.inner.bad = {tf.Module(), tf.Module()}
        with self.assertRaisesRegex(tce.errors.CheckpointError, "m/inner/bad: it is a set"):
            tce.Checkpoint(m=module).save(self.prefix)
        module.inner.bad = tf.train.Checkpoint()
        module.inner.bad._serialize_to_tensors = lambda: {"x": tf.constant(object())}
        with self.assertRaisesRegex(ValueError, "Cannot save m/inner/bad"):
            tce.Checkpoint(m=module).save(self.prefix)
        self.assertEqual(self.names(), [])

    @util.parameterized.parameters(False, True)
    def test_an_adapted_normalization(self, built):
        saved, live = layers.Normalization(), layers.Normalization()
        saved.adapt(X * 3 + 1)
        if built:
            live(X)
        tce.Checkpoint(n=live).read(tce.Checkpoint(n=saved).write(self.prefix), strict=True)
        self.assertAllEqual(live(X), saved(X))

    def test_a_bare_dataset_gets_a_warning(self):
        checkpoint = tce.Checkpoint(data=tf.data.Dataset.range(3))
        with self.assertWarnsOnce("data is a Dataset.*ResumableDataset"):
            checkpoint.save(self.prefix), checkpoint.save(self.prefix)

    def test_global_random_state(self):
        def draw():
            drawn = [random.gauss(0, 1), np.random.normal(), keras.random.normal([])]
            return list(
                map(
                    float,
                    [*drawn, tf.random.normal([]), tf.random.get_global_generator().normal([])],
                )
            )

        keras.backend.clear_session()
        keras.utils.set_random_seed(1)
        tf.random.get_global_generator()
        checkpoint = tce.Checkpoint(random=tce.GlobalRandomState())
        for _ in range(2):  # Keras's generator exists only the second time.
            before = random.getstate()
            path = checkpoint.save(self.prefix)
            self.assertEqual(random.getstate(), before)
            expected = draw()
            checkpoint.restore(path)
            self.assertEqual(draw(), expected)

    def test_random_edits_between_saves_match_stock(self):
        rng, root = random.Random(0), tf.Module()
        modules, checkpoint = [root], tce.Checkpoint(root=root)

        def make():
            table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
            table.insert([1], [rng.randrange(99)])
            variable = tf.Variable([rng.random()] * rng.randint(1, 3))
            return rng.choice(
                [variable, [variable], {"k": variable}, table, tf.Module(), rng.choice(modules)]
            )

        for _ in range(60):
            owner, name = rng.choice(modules), rng.choice("abc")
            present = getattr(owner, name, None)
            if isinstance(present, tf.Variable) and rng.random() < 0.5:
                present[0].assign(rng.random())
            elif present is not None and rng.random() < 0.3:
                delattr(owner, name)
            else:
                setattr(owner, name, new := make())
                modules += [new] * (type(new) is tf.Module)
            ours = tf.train.load_checkpoint(checkpoint.write(self.prefix))
            stock = tf.train.load_checkpoint(
                tf.train.Checkpoint(root=root).write(self.prefix + "2")
            )
            self.assertEqual(ours.get_variable_to_shape_map(), stock.get_variable_to_shape_map())
            for key in ours.get_variable_to_shape_map():  # The object graph is one of them.
                self.assertAllEqual(ours.get_tensor(key), stock.get_tensor(key))


class StrictTest(util.TestCase):
    def test_nothing_is_assigned(self):
        path = tce.Checkpoint(a=tf.Variable(1.0), b=tf.Variable([1.0]), extra=tf.Variable(1)).save(
            self.prefix
        )
        a = tf.Variable(0.0)
        with self.assertRaisesRegex(tce.errors.MismatchError, "new has no value"):
            tce.Checkpoint(a=a, new=tf.Variable(0.0)).restore(path, strict=True)
        with self.assertRaisesRegex(ValueError, r"b/.* has shape \(1,\)"):
            tce.Checkpoint(a=a, b=tf.Variable([0.0, 0.0])).restore(path)
        with self.assertRaisesRegex(tce.errors.MismatchError, "Nothing matches"):
            tce.Checkpoint(other=tf.Module()).restore(path, strict=True)
        self.assertEqual(a.numpy(), 0)
        with self.assertRaisesRegex(AssertionError, "Unresolved object"):
            tce.Checkpoint(a=a).restore(path, strict=True).expect_partial().assert_consumed()
        self.assertEqual(a.numpy(), 1)

    def test_a_value_that_waits_is_checksummed_at_the_call(self):
        path = tce.Checkpoint(later=tf.Variable(1.0)).write(self.prefix)
        util.flip(util.data_file(path))
        with self.assertRaises(tce.errors.CorruptCheckpointError):
            tce.Checkpoint().read(path)

    @util.parameterized.product(traced=[False, True], change=["layer", "shape", "list"])
    def test_a_layer_built_later(self, traced, change):
        class Model(keras.Model):
            def __init__(self, changed):
                super().__init__()
                self.first = layers.Dense(4 + (changed == "shape"))
                self.more = [layers.Dense(4) for _ in range(1 + (changed == "list"))]
                self.last = layers.Dense(4) if changed == "layer" else layers.Identity()

            def call(self, x):
                x = self.first(x)
                for layer in self.more:
                    x = layer(x)
                return self.last(x)

        saved, live = Model(None), Model(change)
        saved(X)
        tce.Checkpoint(m=live).read(
            tce.Checkpoint(m=saved).write(self.prefix), strict=True
        ).expect_partial()
        pattern = {
            "layer": "m/last/_kernel has no",
            "shape": "has shape",
            "list": "m/more/1/bias has no",
        }
        for _ in range(2):  # Catching the error does not make it go away.
            with self.assertRaisesRegex(tce.errors.MismatchError, pattern[change]):
                (tf.function(live) if traced else live)(X)

    def test_an_optimizer_with_more_slots_built_later(self):
        variable = keras.Variable([1.0])
        saved, live = keras.optimizers.SGD(), keras.optimizers.SGD(momentum=0.9)
        saved.build([variable])
        path = tce.Checkpoint(v=variable, o=saved).write(self.prefix)
        tce.Checkpoint(v=variable, o=live).read(path, strict=True)
        with self.assertRaisesRegex(tce.errors.MismatchError, "another optimizer"):
            live.build([variable])

    def test_slots_for_weights_in_another_order(self):
        weights = [keras.Variable([1.0]), keras.Variable([2.0])]
        saved, live = keras.optimizers.Adam(), keras.optimizers.Adam()
        saved.build(weights), live.build(weights[::-1])
        path = tce.Checkpoint(w=weights, o=saved).write(self.prefix)
        with self.assertRaisesRegex(tce.errors.MismatchError, "another order"):
            tce.Checkpoint(w=weights, o=live).read(path, strict=True)

    @util.parameterized.parameters(False, True)
    def test_stocks_files_lack_only_seeds(self, built):
        first, second = Run("sequential"), Run("sequential")
        first.step()
        path = tf.train.Checkpoint(model=first.model, optimizer=first.optimizer).save(self.prefix)
        if built:
            second.step()
        with self.assertWarnsOnce("no random seed state"):
            status = second.checkpoint.restore(path, strict=True)
            second.model(X)
        if not built:
            second.optimizer.build(second.model.trainable_variables)
        status.assert_consumed()
        self.assertSameValues(
            first.model.weights + first.optimizer.variables,
            second.model.weights + second.optimizer.variables,
        )

    def test_a_keras_2_layout(self):
        dense = tf.train.Checkpoint(
            kernel=tf.Variable(tf.ones([4, 4])), bias=tf.Variable(tf.ones([4]))
        )
        path = tf.train.Checkpoint(**{"layer_with_weights-0": dense}).write(self.prefix)
        with self.assertRaisesRegex(tce.errors.MismatchError, "has no value"):
            tce.Checkpoint(functional()).read(path, strict=True)


class DropInTest(util.TestCase):
    @util.parameterized.parameters(itertools.product(BOTH, BOTH))
    def test_statuses_deferral_and_counter(self, writer, reader):
        inner = writer(v=tf.Variable(1.0), it=iter(tf.data.Dataset.range(3)))
        next(inner.it)
        saved = writer(inner=inner, w=tf.Variable(2.0))
        saved.save(self.prefix)
        self.assertEqual(saved.save(self.dir / "ckpt"), f"{self.prefix}-2")
        live = reader()
        with self.assertRaises(AssertionError):
            live.restore(None).assert_consumed()
        status = live.restore(tf.train.latest_checkpoint(str(self.dir)))
        self.assertEqual(live.save_counter.numpy(), 2)
        live.w = tf.Variable(0.0)
        status.assert_existing_objects_matched().assert_nontrivial_match()
        self.assertRaises(AssertionError, status.assert_consumed)
        live.inner = tf.Module()
        live.inner.v, live.inner.it = tf.Variable(0.0), iter(tf.data.Dataset.range(3))
        status.assert_consumed()
        self.assertEqual(
            [live.w.numpy(), live.inner.v.numpy(), int(next(live.inner.it))], [2, 1, 1]
        )
        live.new = tf.Variable(0.0)
        self.assertRaises(AssertionError, status.assert_existing_objects_matched)
        with self.assertRaisesRegex(tf.errors.NotFoundError, "Error when restoring"):
            live.restore(self.prefix + "-9")

    def test_the_later_restore_wins(self):
        paths = [tce.Checkpoint(v=tf.Variable(n)).write(f"{self.prefix}{n}") for n in (1, 2)]
        live = tce.Checkpoint()
        live.read(paths[0]), live.read(paths[1])
        live.v = tf.Variable(0)
        self.assertEqual(live.v.numpy(), 2)

    @util.parameterized.parameters(itertools.product(BOTH, BOTH, [False, True]))
    def test_slot_variables(self, writer, reader, built):
        def step(checkpoint):
            checkpoint.o.minimize(lambda: checkpoint.v**2, var_list=[checkpoint.v])

        saved, live = (
            cls(v=tf.Variable(1.0), o=v1.train.AdamOptimizer()) for cls in (writer, reader)
        )
        step(saved), step(saved)
        if built:
            step(live)
        status = live.restore(saved.save(self.prefix))
        step(saved), step(live)
        status.assert_consumed()
        self.assertSameValues([saved.v, *saved.o.variables()], [live.v, *live.o.variables()])

    @util.parameterized.parameters(itertools.product(BOTH, BOTH))
    def test_graph_mode(self, writer, reader):
        for cls in (writer, reader):
            with self.graph_session() as session:
                iterator = v1.data.make_initializable_iterator(tf.data.Dataset.range(5))
                session.run(iterator.initializer)
                checkpoint = cls(v=tf.Variable(0.0), it=iterator)
                step = [checkpoint.v.assign_add(1), iterator.get_next()]
                checkpoint.restore(tce.latest_checkpoint(self.dir)).initialize_or_restore(session)
                result = session.run(step)
                checkpoint.save(self.prefix)
                operations = len(session.graph.get_operations())
                path = checkpoint.save(self.prefix)
                self.assertLen(session.graph.get_operations(), operations)
        self.assertEqual((result, path), ([2, 1], f"{self.prefix}-4"))

    def test_graph_mode_checks(self):
        def make(stop, shape=()):
            iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.range(stop))
            return tce.Checkpoint(v=tf.Variable(tf.fill(shape, stop)), it=iterator)

        with self.graph_session() as session:
            saved = make(5)
            session.run([saved.v.initializer, saved.it.get_next()])
            path = saved.write(self.dir / "a[1]" / "m")
            with self.assertRaisesRegex(tce.errors.MismatchError, "shape"):
                make(5, [2]).read(path)
            live = make(6)
            with self.assertRaisesRegex(tce.errors.PipelineChangedError, "stop was 5, is 6"):
                live.read(path)
            status = live.read(path, on_pipeline_change="restart")
            gc.collect()
            status.run_restore_ops()
            self.assertEqual(session.run([live.v, live.it.get_next()]), [5, 0])

    def test_write_inside_a_function(self):
        first, second = Collections(), Collections()
        first(X), second(X)
        checkpoint = tce.Checkpoint(m=first)
        tf.function(checkpoint.write)(tf.constant(self.prefix))
        tce.Checkpoint(m=second).read(self.prefix, strict=True)
        self.assertAllEqual(first(X), second(X))
        with self.assertRaises(NotImplementedError):
            tf.function(lambda: checkpoint.save(self.prefix))()

    @util.parameterized.parameters(*BOTH)
    def test_name_based_files(self, cls):
        path = v1.train.Saver({"a": tf.Variable(1.0), "b": tf.Variable(2.0)}).save(
            None, self.prefix
        )
        live = cls(x=tf.Variable(0.0, name="a"))
        status = live.restore(path)
        live.y = tf.Variable(0.0, name="b")
        status.assert_consumed()
        self.assertEqual([live.x.numpy(), live.y.numpy()], [1, 2])
        with self.graph_session() as session:
            live = cls(x=tf.Variable(0.0, name="a"))
            live.read(path).run_restore_ops()
            self.assertEqual(session.run(live.x), 1)

    def test_a_name_based_file_into_what_tensorflow_does_not_track(self):
        def make():
            layer = tf.keras.layers.Layer()
            layer.parts = [tf.keras.layers.Dense(1, name="head"), tf.keras.layers.Dropout(0.5)]
            layer.parts[0].build([1, 1])
            layer.rng, layer.mean = np.random.default_rng(), tf.keras.metrics.Mean(name="m")
            return layer

        saved, live = make(), make()
        path = tce.Saver(saved.parts[0].weights).save(None, self.prefix)
        tce.Checkpoint(model=live, state=tce.State()).restore(path).expect_partial()
        self.assertSameValues(live.parts[0].weights, saved.parts[0].weights)

        path = tce.Saver(saved.weights + saved.mean.variables).save(None, self.prefix)
        del live.rng
        with self.assertWarnsOnce("no random seed state"):
            tce.Checkpoint(model=live).restore(path, strict=True).assert_consumed()

    def test_a_name_based_file_in_which_nothing_matches(self):
        path = v1.train.Saver({"a": tf.Variable(1.0)}).save(None, self.prefix)
        with self.assertWarnsOnce("No variable's name matches"):
            tce.Checkpoint(x=tf.Variable(0.0, name="b")).restore(path)
        self.assertRaises(tce.errors.MismatchError, tce.Checkpoint().restore, path, strict=True)

    def test_keys_that_would_be_others_in_the_next_run(self):
        layer = tf.keras.layers.Layer()
        for key in (object(), tf.Variable(1.0).ref(), tf.keras.layers.Dense(1)):
            layer.parts = {key: tf.keras.layers.Dropout(0.5)}
            with self.assertRaisesRegex(tce.errors.CheckpointError, "keys change from run to run"):
                tce.Checkpoint(layer=layer).write(self.prefix)
        layer.parts = dict.fromkeys(["name=a", (1, 2)], tf.keras.layers.Dropout(0.5))
        tce.Checkpoint(layer=layer).write(self.prefix)

    def test_slots_are_skipped_on_request(self):
        def make(value):
            weight, optimizer = tf.Variable(value), v1.train.MomentumOptimizer(0.1, 0.9)
            optimizer.apply_gradients([(tf.constant(value), weight)])
            return tce.Checkpoint(weight=weight, optimizer=optimizer)

        options = tf.train.CheckpointOptions(experimental_skip_slot_variables=True)
        (live := make(1.0)).read(make(10.0).write(self.prefix), options, strict=True)
        slot = live.optimizer.get_slot(live.weight, "momentum")
        self.assertAllEqual([live.weight, slot], [9, 1])

    def test_name_based_files_are_checked(self):
        path = v1.train.Saver({"a": tf.Variable(1.0)}).save(None, self.prefix)
        live = tce.Checkpoint(x=tf.Variable(0.0, name="a"), y=tf.Variable(0.0, name="c"))
        with self.assertRaisesRegex(tce.errors.MismatchError, "c is not in the checkpoint"):
            live.restore(path, strict=True)
        self.assertEqual(live.x.numpy(), 0)

    def test_deep_copy_and_weak_root(self):
        original = tce.Checkpoint(v=tf.Variable(1.0))
        original.save(self.prefix, tf.train.CheckpointOptions(enable_async=True))
        duplicate = copy.deepcopy(original)
        duplicate.v.assign(2.0)
        original.restore(duplicate.save(self.prefix))
        self.assertEqual(original.v.numpy(), 2)
        root = tf.Module()
        root.v = tf.Variable(1.0)
        checkpoint, reference = tce.Checkpoint(weakref.ref(root)), weakref.ref(root)
        checkpoint.restore(checkpoint.save(self.prefix)).assert_consumed()
        del root
        gc.collect()
        self.assertIsNone(reference())

    def test_options(self):
        called = []
        options = tf.train.CheckpointOptions(
            experimental_io_device="/job:localhost",
            experimental_write_callbacks=[lambda path: called.append(tce.verify(path).ok)],
            experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(2000),
        )
        saved, live = (tce.Checkpoint(v=tf.Variable(tf.random.normal([1000]))) for _ in range(2))
        path = saved.save(self.prefix, options)
        self.assertEqual(called, [True])
        self.assertGreater(len(list(self.dir.glob("*.data-*"))), 2)
        live.restore(path, options).assert_consumed()
        self.assertAllEqual(saved.v, live.v)

    def test_large_state_is_split(self):
        variables = [tf.Variable(tf.fill([5 << 20], float(n))) for n in range(4)]
        path = tce.Checkpoint(v=variables).write(self.prefix)
        self.assertLen(list(self.dir.glob("*.data-*")), 2)
        for cls in BOTH:
            variables[3].assign(variables[0])
            cls(v=variables).read(path).assert_consumed()
            self.assertEqual(variables[3][-1].numpy(), 3)

    def test_registered_savers(self):
        class Special(tf.Module):
            value = 0

        def save(trackables, file_prefix):
            (special,) = trackables.values()
            tf.raw_ops.SaveV2(
                prefix=file_prefix,
                tensor_names=["special"],
                shape_and_slices=[""],
                tensors=[special.value],
            )
            return file_prefix

        def restore(trackables, merged_prefix):
            (special,) = trackables.values()
            special.value = tf.train.load_variable(merged_prefix.numpy().decode(), "special")

        from tensorflow.python.saved_model import registration

        registration.register_checkpoint_saver(
            "test", "special", lambda o: isinstance(o, Special), save, restore
        )
        saved, live = (tce.Checkpoint(s=Special(), v=tf.Variable(n)) for n in (1, 2))
        saved.s.value = 7
        live.restore(saved.save(self.prefix))
        self.assertEqual([live.s.value, live.v.numpy()], [7, 1])


if __name__ == "__main__":
    tf.test.main()
