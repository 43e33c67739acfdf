"""tf.distribute: several devices in this process, and real clusters."""

import itertools

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util, workers


def mirrored(replicas):
    return tf.distribute.MirroredStrategy([f"/cpu:{n}" for n in range(replicas)])


class Run:
    def __init__(self, strategy):
        self.strategy = strategy
        with strategy.scope():
            self.model = tf.keras.layers.RNN([tf.keras.layers.GRUCell(2)])
            self.model.build((1, 1, 2))
            self.total = tf.Variable(
                0.0,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
            self.checkpoint = tce.Checkpoint(model=self.model, total=self.total)

    def add(self):
        self.strategy.run(lambda: self.total.assign_add(3.0))


class MirroredTest(util.TestCase):
    def check(self, saving, restoring, in_background):
        first, second = Run(saving), Run(restoring)
        first.add()
        manager = tce.CheckpointManager(first.checkpoint, self.dir, 1, async_save=in_background)
        with util.writes_held(in_background):
            manager.save()
            first.add()
        tce.CheckpointManager(second.checkpoint, self.dir, 1).restore_or_initialize()
        self.assertEqual(second.total.numpy(), 3 * saving.num_replicas_in_sync)
        for saved, restored in zip(first.model.weights, second.model.weights, strict=True):
            for copy in restoring.experimental_local_results(restored.value):
                self.assertAllEqual(copy, saved.numpy())

    @util.parameterized.parameters(itertools.product([1, 2, 3], [False, True]))
    def test_restores_on_any_number_of_replicas(self, replicas, in_background):
        self.check(mirrored(2), mirrored(replicas), in_background)

    def test_saver(self):
        first, second = Run(mirrored(2)), Run(mirrored(3))
        first.add()
        savers = [tce.Saver({"model": run.model, "total": run.total}) for run in (first, second)]
        savers[1].restore(None, savers[0].save(None, self.prefix))
        self.assertSameValues(
            [*first.model.weights, first.total], [*second.model.weights, second.total]
        )
        listed = tce.Saver([*first.model.variables, first.total])
        listed.restore(None, listed.save(None, self.prefix))
        self.assertLen(util.keys(self.prefix), 6)
        self.assertIn("_TF_CKPT_EXT/replicas/1/Variable", util.keys(self.prefix))

    @util.parameterized.product(replicas=[2, 3], by_name=[False, True])
    def test_each_replica_gets_its_own_copy(self, replicas, by_name):
        def make(strategy):
            with strategy.scope():
                norm = tf.keras.layers.BatchNormalization()
                norm.build([None, 1])
                on_read = {"synchronization": tf.VariableSynchronization.ON_READ}
                seen = tf.Variable(0, aggregation=tf.VariableAggregation.SUM, **on_read)
            objects = {"norm": norm, "seen": seen}
            return norm, seen, tce.Saver(objects) if by_name else tce.Checkpoint(**objects)

        def copies(variable):
            return [copy.numpy().item() for copy in variable.values]

        norm, seen, saving = make(mirrored(2))
        for number, (mean, count) in enumerate(
            zip(norm.moving_mean.value.values, seen.values, strict=True)
        ):
            mean.assign([number + 5.0]), count.assign(3 * number + 1)
        norm, seen, live = make(mirrored(replicas))
        with self.assertSilent():
            if by_name:
                live.restore(None, saving.save(None, self.prefix))
            else:
                live.read(saving.write(self.prefix), strict=True).assert_consumed()
        expected = [[5, 6], [1, 4]] if replicas == 2 else [[5, 5, 5], [3, 1, 1]]
        self.assertEqual([copies(norm.moving_mean.value), copies(seen)], expected)
        self.assertLen([key for key in util.keys(self.prefix) if "/replicas/" in key], 2)

    @util.slow
    def test_the_same_global_batches_on_other_replicas(self):
        def make(replicas, size=6):
            rows = tf.data.Dataset.range(27).shuffle(27, seed=1).map(lambda n: (n, tf.range(n % 3)))
            batches = mirrored(replicas).experimental_distribute_dataset(rows.ragged_batch(size))
            return tce.ResumableDataset(batches)

        def read(data):
            return [np.concatenate(numbers.values).tolist() for numbers, _ in data]

        saved, live = make(2), make(3)
        read(saved), list(itertools.islice(saved, 2))
        path = tce.Checkpoint(d=saved).write(self.prefix)
        with self.assertSilent():
            tce.Checkpoint(d=live).read(path)
        expected = [read(saved), read(saved)]
        self.assertEqual([read(live), read(live)], expected)
        tce.Checkpoint(d=live).read(path)  # Its shuffle is wound back.
        self.assertEqual([read(live), read(live)], expected)
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "batch_size was 6, is 9"):
            tce.Checkpoint(d=make(3, 9)).read(path)

    def test_a_shape_mismatch_assigns_nothing(self):
        path = tce.Checkpoint(a=tf.Variable(1.0), b=tf.Variable([1.0])).write(self.prefix)
        with mirrored(2).scope():
            live = tce.Checkpoint(a=tf.Variable(0.0), b=tf.Variable([0.0, 0.0]))
        self.assertRaises(tce.errors.MismatchError, live.read, path)
        self.assertEqual(live.a.numpy(), 0)

    def test_values_go_to_the_host_and_back_to_their_device(self):
        with tf.device("/cpu:2"):
            variable = tf.Variable(1.0)
        devices = []

        class Spy(tf.train.experimental.ShardByTaskPolicy):
            def __call__(self, tensors):
                devices.extend(tensor.tensor.device for tensor in tensors)
                return super().__call__(tensors)

        checkpoint = tce.Checkpoint(v=variable)
        checkpoint.write(
            self.prefix, tf.train.CheckpointOptions(experimental_sharding_callback=Spy())
        )
        checkpoint.read(self.prefix)
        self.assertEqual({device[-5:] for device in devices}, {"CPU:0"})
        self.assertEndsWith(variable.device, "CPU:2")

    @util.slow
    def test_a_distributed_dataset(self):
        strategy = mirrored(2)

        def make():
            dataset = tf.data.Dataset.range(10).shuffle(10, seed=1).batch(4)
            return tce.ResumableDataset(strategy.experimental_distribute_dataset(dataset))

        def read(data):
            return [[part.numpy().tolist() for part in batch.values] for batch in data]

        whole, saved = make(), make()
        expected = [read(whole) for _ in range(4)]
        for epoch in range(3):
            for position, _ in enumerate(saved, start=1):
                live = make()
                tce.Checkpoint(d=live).read(tce.Checkpoint(d=saved).write(self.prefix))
                self.assertEqual((live.epoch, live.position), (epoch, position))
                self.assertEqual(
                    [read(live), read(live)], [expected[epoch][position:], expected[epoch + 1]]
                )

    def test_a_distributed_iterator_is_never_dropped(self):
        iterator = iter(
            mirrored(2).experimental_distribute_dataset(tf.data.Dataset.range(4).batch(2))
        )
        pattern = "distributed iterator.*ResumableDataset"
        self.assertRaisesRegex(ValueError, pattern, tce.Checkpoint, it=iterator)
        for owner, value in itertools.product(
            [tf.Module, tf.keras.layers.Layer], [iterator, [iterator], {"a": iterator}]
        ):
            holder = owner()
            holder.it = value
            self.assertRaisesRegex(ValueError, pattern, tce.Checkpoint(m=holder).save, self.prefix)
            self.assertRaisesRegex(
                ValueError, pattern, tce.Saver({"m": holder}).save, None, self.prefix
            )
        for var_list in ([iterator], {"it": iterator}):
            self.assertRaisesRegex(ValueError, pattern, tce.Saver(var_list).save, None, self.prefix)


class ClusterTest(util.TestCase):
    @util.parameterized.parameters(
        "kill_and_resume",
        "checking",
        "shared_state",
        "preemption",
        "parameter_servers",
        "graph_cluster",
        "history",
        "lagging",
        "fitting",
        "waiting",
        "remote_variables",
    )
    def test_scenario(self, name):
        util.forked(
            "-m",
            "tests.clusters",
            name,
            self.dir,
            before=self.isolated(),
            CUDA_VISIBLE_DEVICES="-1",
            # Keras 3's own fit fails on several workers.
            **({"TF_USE_LEGACY_KERAS": "1"} if name == "fitting" else {}),
        )
        self.assertNotEmpty(list(self.dir.rglob("*.index")))

    @util.parameterized.parameters("loops", "numbers", "fits")
    def test_workers_whose_state_differs(self, group):
        options = {"TF_USE_LEGACY_KERAS": "1"} if group == "fits" else {}
        arguments = "-m", "tests.workers", self.dir, group
        done = util.forked(*arguments, before=self.isolated(), CUDA_VISIBLE_DEVICES="-1", **options)
        self.assertEqual(done.stdout.split(), [case.__name__ for case in workers.GROUPS[group]])


if __name__ == "__main__":
    tf.test.main()
