"""A save never drops what a restore still holds."""

import gc

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.checkpoint_test import MODELS, Run, X
from tests.restore.identity_test import stack, step

optimizers = tf.keras.optimizers


class LazyModule(tf.Module):
    def __init__(self):
        self.calls = tf.Variable(0)
        self.parts = []

    def build(self, fill):
        self.weight = tf.Variable([fill])
        self.parts.append(tf.Variable(fill + 1))
        self.table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 0)
        self.iterator = iter(tf.data.Dataset.range(5))
        self.state = tce.State(array=None)


class LateParts(tf.keras.layers.Layer):
    """Its build fills a list and a dict, which TensorFlow does not track."""

    def __init__(self, words=(), alpha=4):
        super().__init__()
        self.words, self.alpha, self.steps, self.heads = list(words), alpha, [], {}

    def build(self, shape):
        self.steps += [tf.keras.layers.StringLookup(), tf.keras.layers.Embedding(4, 2)]
        self.heads["main"] = tf.keras.layers.Dense(2)
        self.steps[1].build(shape), self.heads["main"].build([None, 2])
        self.heads["main"].enable_lora(1, lora_alpha=self.alpha)
        if self.words:
            self.steps[0].adapt(self.words)

    def call(self, x):
        return self.heads["main"](self.steps[1](self.steps[0](x)))


class CarryTest(util.TestCase):
    def test_what_is_known_of_unbuilt_layers_is_carried_too(self):
        def built(**options):
            (layer := LateParts(**options)).build([3])
            return tce.Checkpoint(layer=layer)

        words, saved = tf.constant(list("abc")), built(words="abbccc")
        (unbuilt := tce.Checkpoint(layer=LateParts())).read(saved.write(self.dir / "first"))
        path = unbuilt.write(self.prefix)
        (live := built()).read(path, strict=True)
        for checkpoint in (live, unbuilt):
            self.assertAllEqual(checkpoint.layer(words), saved.layer(words))
        self.assertRaisesRegex(tce.errors.MismatchError, "lora_alpha", built(alpha=1).read, path)

    @util.parameterized.parameters(*MODELS)
    def test_runs_that_take_no_step_lose_nothing(self, name):
        first = Run(name)
        first.step(), first.step()
        tce.CheckpointManager(first.checkpoint, self.dir, 1).save()
        with self.assertSilent():
            for number in (1, 2, 3):
                run = Run(name)
                manager = tce.CheckpointManager(run.checkpoint, self.dir, 1, async_save=True)
                self.assertEqual(manager.restore_or_initialize(), f"{self.prefix}-{number}")
                self.assertEqual(int(run.optimizer.iterations), int(first.optimizer.iterations))
                manager.save()
            manager.sync()
            first.step(), run.step()
        self.assertSameValues(first.variables, run.variables)

    @util.parameterized.parameters(False, True)
    def test_a_lazily_built_module(self, expects_partial):
        saved = LazyModule()
        saved.build(7.0), saved.table.insert([1], [2]), next(saved.iterator)
        saved.state.array = X
        path = tce.Checkpoint(m=saved).write(self.prefix)
        for name in ("m", "renamed"):
            idle = LazyModule()
            status = tce.Checkpoint(m=idle).read(path)
            if expects_partial:
                status.expect_partial()
            path = tce.Checkpoint(**{name: idle}).write(self.prefix)
        live = LazyModule()
        status = tce.Checkpoint(renamed=live).read(path)
        live.build(0.0)
        status.assert_consumed()
        found = [live.weight[0], live.parts[0], live.table.lookup([1])[0], next(live.iterator)]
        self.assertEqual(list(map(int, found)), [7, 8, 2, 1])
        self.assertAllEqual(live.state.array, X)

    def test_slots_that_wait_with_their_variable(self):
        def train(checkpoint):
            checkpoint.o.minimize(lambda: checkpoint.m.weight**2, var_list=[checkpoint.m.weight])

        adam = tf.compat.v1.train.AdamOptimizer
        saved, idle, live = (tce.Checkpoint(m=LazyModule(), o=adam()) for _ in range(3))
        saved.m.build(3.0), train(saved)
        idle.read(saved.write(self.prefix))
        live.read(idle.write(self.prefix))
        live.m.build(0.0), train(saved), train(live)
        self.assertSameValues(*([c.m.weight, *c.o.variables()] for c in (saved, live)))

    def test_carried_slots_keep_their_identity(self):
        model, optimizer = stack("a", "b", frozen=0), optimizers.Adam()
        step(model, optimizer)
        idle = tce.Checkpoint(m=stack("a", "b", frozen=0), o=optimizers.Adam())
        idle.read(tce.Checkpoint(m=model, o=optimizer).write(self.prefix))
        live = tce.Checkpoint(m=stack("a", "b", frozen=1), o=optimizers.Adam())
        live.read(idle.write(self.prefix), strict=True)
        self.assertRaisesRegex(tce.errors.MismatchError, "slots", step, live.m, live.o)

    def test_anything_else_gets_one_warning(self):
        path = tce.Checkpoint(a=tf.Variable(1), gone=tf.Variable(2), m=stack("a", "b")).save(
            self.prefix
        )
        live = tce.Checkpoint(a=tf.Variable(0), m=stack("a"))
        live.read(path)
        gc.collect()
        with self.assertWarnsOnce("leaves out .*: gone, .*b/kernel"):
            live.write(self.prefix), live.write(self.prefix)
        live = tce.Checkpoint(a=tf.Variable(0))
        live.read(path).expect_partial()
        with self.assertSilent():
            live.write(self.prefix)


if __name__ == "__main__":
    tf.test.main()
