"""A callable SaveSpec runs once for each save, and at no other time."""

import itertools

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

v1 = tf.compat.v1
StockBuilder = tce.SaverBuilder.__mro__[-2]


class Counting(tce.SaveableObject):
    def __init__(self, name="counted", spec=tce.SaveSpec, **spec_options):
        self.calls = 0
        self.runs = tf.Variable(0)
        self.value = tf.Variable([1.0, 2.0])
        super().__init__(self.value, [spec(self.read, "", name, tf.float32, **spec_options)], name)

    def read(self):
        self.calls += 1
        with tf.control_dependencies([self.runs.assign_add(1)]):
            return tf.identity(self.value)

    def restore(self, restored_tensors, restored_shapes):
        shape = restored_shapes[0] if restored_shapes else [-1]
        return self.value.assign(tf.reshape(restored_tensors[0], shape))


class Nosy:
    """Reads each tensor twice, and stores it under another key."""

    def save_op(self, filename_tensor, saveables):
        specs = [spec for saveable in saveables for spec in saveable.specs]
        tensors = [(spec.tensor + spec.tensor) / 2 for spec in specs]
        names = ["x/" + spec.name for spec in specs]
        return tf.raw_ops.SaveV2(
            prefix=filename_tensor,
            tensor_names=names,
            shape_and_slices=[""] * len(names),
            tensors=tensors,
        )

    def restore_op(self, filename_tensor, saveable, preferred_shard):
        (spec,) = saveable.specs
        return tf.raw_ops.RestoreV2(
            prefix=filename_tensor,
            tensor_names=["x/" + spec.name],
            shape_and_slices=[""],
            dtypes=[spec.dtype],
        )


BUILDERS = [
    lambda: None,
    tce.SaverBuilder,
    StockBuilder,
    type("OnOurs", (Nosy, tce.SaverBuilder), {}),
    type("OnStock", (Nosy, StockBuilder), {}),
]
OPTIONS = [{}, {"sharded": True}, {"reshape": True}, {"restore_sequentially": True}]
CASES = [
    *itertools.product([tce.Saver], BUILDERS, OPTIONS),
    *itertools.product([v1.train.Saver], [tce.SaverBuilder], OPTIONS),
]


class SingleEvaluationTest(util.TestCase):
    @util.parameterized.parameters(CASES)
    def test_eager(self, cls, builder, options):
        saveable = Counting()
        saver = cls([saveable], builder=builder(), **options)
        self.assertEqual(saveable.calls, 0)
        for saves in (1, 2):
            saveable.value.assign([saves, 5.0])
            path = saver.save(None, self.prefix)
            saveable.value.assign([0.0, 0.0])
            saver.restore(None, path)
            self.assertEqual(saveable.calls, saves)
            self.assertAllEqual(saveable.value, [saves, 5])

    @util.parameterized.parameters(CASES)
    def test_graph(self, cls, builder, options):
        with self.graph_session() as session:
            saveable = Counting()
            saver = cls([saveable], builder=builder(), **options)
            session.run(v1.global_variables_initializer())
            for saves in (1, 2):
                path = saver.save(session, self.prefix)
                session.run(saveable.value.assign([0.0, 0.0]))
                saver.restore(session, path)
                self.assertEqual((saveable.calls, session.run(saveable.runs)), (1, saves))
                self.assertAllEqual(session.run(saveable.value), [1, 2])

    def test_stock_spec(self):
        saveable = Counting(spec=StockBuilder.SaveSpec, device="/cpu:0")
        saver = tce.Saver([saveable], reshape=True)
        saver.restore(None, saver.save(None, self.prefix))
        self.assertEqual(saveable.calls, 1)

    @util.parameterized.parameters(False, True)
    def test_checkpoint(self, in_background):
        saveable = Counting()

        class Holder(tf.Module):
            def _gather_saveables_for_checkpoint(self):
                def factory(name):
                    saveable.name = saveable.specs[0].name = name
                    return saveable

                return {"state": factory}

        checkpoint = tce.Checkpoint(holder=Holder())
        path = checkpoint.save(self.prefix, tf.train.CheckpointOptions(enable_async=in_background))
        saveable.value.assign([0.0, 0.0])
        checkpoint.restore(path, strict=True).assert_consumed()
        self.assertEqual(saveable.calls, 1)
        self.assertAllEqual(saveable.value, [1, 2])

    def test_a_callable_needs_a_dtype_and_must_give_it(self):
        with self.assertRaisesRegex(AssertionError, "dtype"):
            tce.SaveSpec(lambda: tf.ones([]), "", "x")
        spec = tce.SaveSpec(lambda: tf.ones([]), "", "x", tf.int32)
        with self.assertRaisesRegex(TypeError, "declares dtype int32 and gave float32"):
            tce.Saver([tce.SaveableObject(None, [spec], "x")]).save(None, self.prefix)

    def test_device_is_lazy_and_cached(self):
        saveable = Counting()
        self.assertEqual(saveable.calls, 0)
        self.assertEqual([saveable.device] * 2, [saveable.device, saveable.value.device])
        self.assertEqual(saveable.calls, 1)
        placed = Counting(device="/cpu:1")
        self.assertEqual((placed.device, placed.calls), ("/cpu:1", 0))


if __name__ == "__main__":
    tf.test.main()
