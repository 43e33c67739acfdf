"""Parts of TensorFlow's behaviour that other people's code relies on."""

import time

import tensorflow as tf
from tensorflow.python.checkpoint.async_checkpoint_helper import AsyncCheckpointHelper
from tensorflow.python.saved_model import registration
from tensorflow.python.saved_model.pywrap_saved_model import metrics

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src import compat

v1 = tf.compat.v1


def difference(inputs, outputs):
    return inputs - outputs


class DropInTest(util.TestCase):
    def test_children_that_are_made_on_demand(self):
        class OnDemand(tf.__internal__.tracking.Trackable):
            def _lookup_dependency(self, name, cached_dependencies=None):
                return vars(self).setdefault(name, tf.Variable(0))

        live = OnDemand()
        path = tce.Checkpoint(o=tf.train.Checkpoint(x=tf.Variable(7))).write(self.prefix)
        tce.Checkpoint(o=live).read(path, strict=True)
        self.assertEqual(int(live.x), 7)

    def test_an_object_that_has_gained_a_registered_saver(self):
        class Gained(tf.Module):
            value = 0

        def restore(trackables, merged_prefix):
            ((key, gained),) = trackables.items()
            gained.value = tf.train.load_variable(merged_prefix.numpy().decode(), key)

        registration.register_checkpoint_saver(
            "test",
            "gained",
            lambda o: isinstance(o, Gained),
            lambda trackables, file_prefix: [],
            restore,
        )
        live = tce.Checkpoint(g=Gained())
        live.read(tce.Checkpoint(g=tf.Variable(7)).write(self.prefix))
        self.assertEqual(live.g.value, 7)

    def test_dtensor_variables(self):
        dtensor = tf.experimental.dtensor
        mesh = dtensor.create_mesh([("x", 2)], devices=["CPU:0", "CPU:1"])
        whole = dtensor.copy_to_mesh(tf.range(4.0), dtensor.Layout.replicated(mesh, 1))
        variable = dtensor.DVariable(dtensor.relayout(whole, dtensor.Layout(["x"], mesh)))
        manager = tce.CheckpointManager(
            tce.Checkpoint(v=variable), self.dir, 1, require_finite=True
        )
        manager.save(), variable.assign(variable * 0), manager.restore_or_initialize()
        self.assertAllEqual(dtensor.unpack(variable.read_value()), [[0, 1], [2, 3]])

    def test_a_sharded_v1_pattern(self):
        with self.graph_session() as session:
            variable = v1.Variable(5)
            session.run(variable.initializer)
            saver = tce.Saver(sharded=True, write_version=v1.train.SaverDef.V1)
            saver.save(session, self.prefix), session.run(variable.assign(0))
            saver.restore(session, self.prefix + "-?????-of-?????")
            self.assertEqual(session.run(variable), 5)

    def test_a_manager_of_an_async_helper(self):
        variable = tf.Variable(1)
        manager = tce.CheckpointManager(
            AsyncCheckpointHelper(tf.train.Checkpoint, v=variable), self.dir, 1
        )
        path = manager.save()
        variable.assign(2), manager.sync()
        self.assertEqual([manager._latest_checkpoint, manager.restore_or_initialize()], [path] * 2)
        self.assertEqual(int(variable), 1)

    def test_a_clock_that_is_behind(self):
        path = tce.Checkpoint().write(self.prefix)
        v1.train.update_checkpoint_state(str(self.dir), path, [path], None, [1.0], time.time() + 99)
        with self.assertLogs(tf.get_logger()) as logs:
            tce.CheckpointManager(tce.Checkpoint(), self.dir, 1)
        self.assertIn("behind the last preserved checkpoint timestamp", logs.output[0])

    def test_an_iterator_of_another_structure(self):
        path = tce.Checkpoint(it=iter(tf.data.Dataset.range(3))).write(self.prefix)
        with self.assertRaises(tf.errors.NotFoundError) as caught:
            tce.Checkpoint(it=iter(tf.data.Dataset.range(3).repeat())).read(path)
        self.assertIsInstance(caught.exception, tce.errors.PipelineChangedError)

    def test_tensorflows_metrics(self):
        def counts(label):
            readers = metrics.GetCheckpointWriteDurations, metrics.GetCheckpointReadDurations
            return [v1.HistogramProto.FromString(read(api_label=label)).num for read in readers]

        checkpoint, saver = tce.Checkpoint(v=tf.Variable(1)), tce.Saver({"v": tf.Variable(1)})
        for label, work in [
            ("checkpoint_v2", lambda: checkpoint.restore(checkpoint.save(self.prefix))),
            ("saver_v1", lambda: saver.restore(None, saver.save(None, self.prefix))),
        ]:
            before = counts(label)
            work()
            self.assertEqual(counts(label), [count + 1 for count in before])

    def test_tensorflows_metric_of_sizes(self):
        checkpoint = tce.Checkpoint(v=tf.Variable(1))
        size = compat.checkpoint_size(checkpoint.write(self.prefix))
        before = metrics.GetCheckpointSize(api_label="checkpoint_v2", filesize=size)
        checkpoint.write(self.prefix)
        self.assertEqual(
            metrics.GetCheckpointSize(api_label="checkpoint_v2", filesize=size), before + 1
        )

    def monitored(self, last_step, initializes=False):
        """The elements that a job under MonitoredTrainingSession trains on."""
        with tf.Graph().as_default():
            step, dataset = v1.train.get_or_create_global_step(), v1.data.Dataset.range(100)
            make = (
                v1.data.make_initializable_iterator
                if initializes
                else v1.data.make_one_shot_iterator
            )
            iterator = make(dataset)
            v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, tce.IteratorSaveable(iterator))
            fetches, seen = [iterator.get_next(), step.assign_add(1)], []
            local_init_op = iterator.initializer if initializes else None
            with v1.train.MonitoredTrainingSession(
                checkpoint_dir=str(self.dir),
                scaffold=v1.train.Scaffold(saver=tce.Saver(), local_init_op=local_init_op),
                hooks=[v1.train.StopAtStepHook(last_step=last_step)],
                save_checkpoint_steps=2,
                log_step_count_steps=None,
            ) as session:
                while not session.should_stop():
                    seen.append(session.run(fetches)[0])
        return seen

    @util.parameterized.parameters(True, False)
    def test_a_monitored_session_resumes_or_says_so(self, initializes):
        with self.assertSilent():
            self.assertEqual(self.monitored(4, initializes), [0, 1, 2, 3])
            self.assertEqual(self.monitored(6, initializes), [4, 5])
        (self.dir / "checkpoint").unlink()
        with self.assertWarnsOnce("restored nothing .*model.ckpt-6 is spared"):
            self.monitored(2, initializes)

    def test_a_named_function_in_a_wrappers_config(self):
        wrapper = tce.rnn.ResidualWrapper(tf.keras.layers.GRUCell(2), difference)
        self.assertIs(type(wrapper).from_config(wrapper.get_config())._residual_fn, difference)
        model = tf.keras.Sequential([tf.keras.Input([1, 2]), tf.keras.layers.RNN(wrapper)])
        model.save(path := self.dir / "m.keras")
        self.assertRaisesRegex(Exception, "difference", tf.keras.models.load_model, path)
        for options in ({"safe_mode": False}, {"custom_objects": {"difference": difference}}):
            self.assertIs(
                tf.keras.models.load_model(path, **options).layers[0].cell._residual_fn, difference
            )

    def test_strict_in_the_managers_constructor(self):
        tce.CheckpointManager(tce.Checkpoint(v=tf.Variable(1)), self.dir, 1).save()
        live = tce.Checkpoint(v=tf.Variable(0), metric=tf.keras.metrics.Mean())
        manager = tce.CheckpointManager(live, self.dir, 1, strict=False)
        self.assertRaises(tce.errors.MismatchError, manager.restore_or_initialize, strict=True)
        manager.restore_or_initialize()
        self.assertEqual(int(live.v), 1)

    def test_lambdas_in_a_wrappers_config(self):
        wrapper = tce.rnn.ResidualWrapper(tf.keras.layers.GRUCell(2), lambda a, b: a - b)
        self.assertEqual(type(wrapper).from_config(wrapper.get_config())._residual_fn(3, 1), 2)
        model = tf.keras.Sequential([tf.keras.Input([1, 2]), tf.keras.layers.RNN(wrapper)])
        model.save(self.dir / "m.keras")
        with self.assertRaisesRegex(Exception, "safe_mode"):
            tf.keras.models.load_model(self.dir / "m.keras")
        self.assertLen(tf.keras.models.load_model(self.dir / "m.keras", safe_mode=False).weights, 3)


if __name__ == "__main__":
    tf.test.main()
