"""tce.function: the noise of a compiled step."""

import itertools

import keras
import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

DRAWS = {
    "normal": lambda: tf.random.normal([4]),
    "uniform": lambda: tf.random.uniform([4]),
    "truncated": lambda: tf.random.truncated_normal([4]),
    "integers": lambda: tf.random.uniform([4], 0, 1 << 30, tf.int32),
    "seeded": lambda: tf.random.normal([4], seed=7),
    "categorical": lambda: tf.random.categorical(tf.zeros([1, 1000]), 8),
    "shuffle": lambda: tf.random.shuffle(tf.range(20)),
    "dropout": lambda: tf.nn.dropout(tf.ones([64]), 0.5),
    "branch": lambda: tf.cond(tf.random.uniform([]) < 2, DRAWS["normal"], lambda: tf.zeros([4])),
    "loop": lambda: tf.map_fn(lambda x: x + tf.random.normal([]), tf.zeros([4])),
}

# Prints its step and its noise, up to a step. No seed is set.
TRAINER = """
import sys, tensorflow as tf, tf_ckpt_ext as tce
directory, last = sys.argv[1], int(sys.argv[2])
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

class Lazy(tf.Module):
    weight = None

    @tce.function
    def __call__(self, x):
        if self.weight is None:
            self.weight = tf.Variable(tf.random.uniform([]))
            self.other = tf.Variable(lambda: tf.random.normal([]))
        return self.weight + tf.reduce_sum(tf.random.normal(x.shape))

plain = tce.function(lambda: tf.random.normal([]))
compiled = tce.function(lambda: tf.random.normal([]), jit_compile=True)
around = tce.function(lambda: strategy.run(lambda: tf.random.normal([])))
around_compiled = tce.function(lambda: strategy.run(lambda: compiled()))
lazy, step = Lazy(), tf.Variable(0)
manager = tce.CheckpointManager(tce.Checkpoint(lazy=lazy, step=step), directory, None)
manager.checkpoint.restore(sys.argv[3] if sys.argv[3:] else None)
while step < last:
    values = [lazy(tf.zeros([int(step) // 2 + 1])), compiled()]
    for result in (around(), around_compiled(), strategy.run(plain), strategy.run(compiled)):
        values += strategy.experimental_local_results(result)
    print(int(step.assign_add(1)), *map(float, values))
    manager.save()
"""


class FunctionTest(util.TestCase):
    def manager(self):
        return tce.CheckpointManager(tce.Checkpoint(), self.dir, 1)

    @util.parameterized.product(name=list(DRAWS), jit_compile=[False, True])
    def test_noise_resumes_and_differs_in_each_step(self, name, jit_compile):
        manager, draw = self.manager(), tce.function(DRAWS[name], jit_compile=jit_compile)
        with self.assertSilent():
            first = draw().numpy()
        manager.save()
        expected = [draw().numpy() for _ in range(3)]
        for one, other in itertools.combinations([first, *expected], 2):
            self.assertNotAllEqual(one, other)
        manager.restore_or_initialize()
        self.assertAllEqual([draw() for _ in range(3)], expected)

    def test_in_a_new_process_with_replicas_retraces_and_late_variables(self):
        def run(directory, *arguments):
            return util.forked("-c", TRAINER, self.dir / directory, *arguments).stdout.splitlines()

        whole = run("a", "5")
        self.assertEqual(run("a", "5", self.dir / "a/ckpt-2"), whole[2:])
        numbers = [word for line in whole + run("b", "1") for word in line.split()[1:]]
        self.assertLen(set(numbers), 6 * 10)

    def test_the_distribution_is_kept(self):
        draw = tce.function(lambda: tf.random.normal([], 3.0, 2.0))
        values = np.array([draw() for _ in range(2000)])
        self.assertAllClose([values.mean(), values.std()], [3, 2], atol=0.25)
        self.assertLess(abs(np.corrcoef(values[1:], values[:-1])[0, 1]), 0.12)

    @util.parameterized.parameters(None, 0, 3)
    def test_ops_share_numbers_only_if_they_share_a_seed(self, global_seed):
        tf.random.set_seed(global_seed)
        draw = tce.function(lambda: [tf.random.normal([], seed=s) for s in (None, None, 1, 1, 2)])
        rows = np.array([draw() for _ in range(3)])
        self.assertAllEqual(rows[:, 2], rows[:, 3])
        self.assertLen(np.unique(rows), 3 * 4)

    def test_a_global_seed_repeats_a_run(self):
        def run(seed):
            tf.random.set_seed(seed)
            draw = tce.function(DRAWS["normal"])
            return [draw(), draw()]

        self.assertAllEqual(run(5), run(5))
        self.assertNotAllEqual(run(5), run(6))

    def test_a_vectorized_map_draws_for_each_row(self):
        add_noise = lambda x: x + tf.random.normal([])  # noqa: E731
        draw = tce.function(lambda: tf.vectorized_map(add_noise, tf.zeros([8])))
        self.assertLen(np.unique(draw()), 8)

    def test_it_takes_the_arguments_of_tf_function(self):
        class Model(tf.Module):
            @tce.function(input_signature=[tf.TensorSpec([None])], reduce_retracing=True)
            def double(self, x):
                """Doubles."""
                if tf.size(x) > 1:  # AutoGraph converts this.
                    x *= 2
                return x

        model = Model()
        self.assertAllEqual(
            [model.double([1.0, 2.0]), model.double(x=[1.0, 3.0])], [[2, 4], [2, 6]]
        )
        self.assertEqual(model.double.experimental_get_tracing_count(), 1)
        self.assertEqual((Model.double.__name__, Model.double.__doc__), ("double", "Doubles."))
        self.assertAllEqual(tce.function(keras.layers.ReLU())(tf.constant([-1.0, 1])), [0, 1])
        self.assertEqual(tce.function(lambda x: 1 if x > 0 else 0)(tf.constant(1)), 1)
        with self.assertRaises(tf.errors.OperatorNotAllowedInGraphError):
            tce.function(lambda x: 1 if x > 0 else 0, autograph=False)(tf.constant(1))

    def test_in_a_map_it_follows_the_pipeline(self):
        augment = tce.function(lambda x: x + tf.random.normal([]))
        augment(tf.constant(0.0))  # A look at a sample leaves a trace.

        def data():
            rows = tf.data.Dataset.from_tensor_slices(tf.zeros([8]))
            return tce.ResumableDataset(rows.map(augment, num_parallel_calls=4).prefetch(4))

        old, new = data(), data()
        with self.assertSilent():
            iterator = iter(old)
            seen = [next(iterator) for _ in range(3)]
            path = tce.Checkpoint(data=old).write(self.dir / "data")
            expected = list(iterator)
            augment(tf.constant(0.0))
            tce.Checkpoint(data=new).read(path)
        self.assertAllEqual(list(new), expected)
        self.assertLen(np.unique(seen + expected), 8)

    def test_a_saved_model_keeps_its_noise(self):
        module = tf.Module()
        module.draw = tce.function(DRAWS["normal"])
        module.draw()
        tf.saved_model.save(module, str(self.dir))
        loaded = tf.saved_model.load(str(self.dir))
        self.assertNotAllEqual(loaded.draw(), loaded.draw())

    def test_nested_functions(self):
        inner, earlier = tce.function(DRAWS["normal"]), tf.function(DRAWS["uniform"])
        inner(), earlier()
        with self.assertSilent():
            rows = tce.function(lambda: [inner(), inner(), tf.function(DRAWS["normal"])()])()
        self.assertLen(np.unique(rows), 12)
        with self.assertWarnsOnce("calls RandomUniform.*inner tf.function"):
            tce.function(lambda: earlier())()

    def test_a_global_random_state_holds_it_too(self):
        checkpoint, draw = (
            tce.Checkpoint(random=tce.GlobalRandomState()),
            tce.function(DRAWS["loop"]),
        )
        path, expected = checkpoint.write(self.dir / "random"), draw()
        checkpoint.read(path)
        self.assertAllEqual(draw(), expected)

    def test_without_a_trace_it_is_the_plain_function(self):
        self.addCleanup(tf.config.run_functions_eagerly, False)
        tf.config.run_functions_eagerly(True)
        self.assertEqual(tce.function(lambda: tf.random.normal([2]).numpy().shape)(), (2,))


if __name__ == "__main__":
    tf.test.main()
