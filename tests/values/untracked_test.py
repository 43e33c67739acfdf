"""Generators on a module, Python state in a session, and variables that a save sees are lost."""

import gc
import json
import random

import keras
import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tf_ckpt_ext._src.values import codec

v1 = tf.compat.v1
GENERATORS = [np.random.default_rng, np.random.RandomState, random.Random]


def holder(kind, rng):
    owner = kind()
    owner.weight = tf.Variable(0.0)
    owner.rng, owner.more = rng, {"same": [rng]}
    return owner


class GeneratorsTest(util.TestCase):
    @util.parameterized.product(
        kind=[tf.Module, keras.layers.Identity, tce.Checkpoint], make=GENERATORS
    )
    def test_a_generator_on_an_object_resumes(self, kind, make):
        old, new = holder(kind, make()), holder(kind, rng := make())
        old.rng.random()
        with self.assertSilent():
            path = tce.Checkpoint(owner=old).write(self.prefix)
            status = tce.Checkpoint(owner=new).read(path, strict=True)
        gc.collect()
        status.assert_consumed()
        self.assertEqual(rng.random(), old.rng.random())

    @util.parameterized.parameters(tf.Module, tce.State)
    def test_it_spawns_the_same_children(self, kind):
        old, new = kind(), kind()
        old.rng, new.rng = np.random.default_rng().spawn(1)[0], np.random.default_rng([1, 2])
        old.rng.spawn(3)
        tce.Checkpoint(owner=new).read(tce.Checkpoint(owner=old).write(self.prefix))
        self.assertEqual(new.rng.spawn(1)[0].random(), old.rng.spawn(1)[0].random())

    def test_a_state_of_release_0_3_leaves_the_spawning_alone(self):
        saved = {"Generator": codec.encode(np.random.default_rng(5).bit_generator.state)}
        state = tce.State(rng=np.random.default_rng(1))
        state.deserialize(json.dumps({"version": 1, "fields": {"rng": saved}}))
        self.assertEqual(state.rng.random(), np.random.default_rng(5).random())
        expected = np.random.default_rng(1).spawn(1)[0].random()
        self.assertEqual(state.rng.spawn(1)[0].random(), expected)

    def test_generators_as_arguments_and_in_a_warm_start(self):
        def objects():
            return {"one": random.Random(), "more": [np.random.default_rng()]}

        old, new = objects(), objects()
        model, other = (keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]) for _ in "ab")
        model.layers[0].rng, other.layers[0].rng = np.random.default_rng(), np.random.default_rng()
        with self.assertSilent():
            path = tce.Checkpoint(model=model, **old).write(self.prefix)
            tce.Checkpoint(**new).read(path).expect_partial()
            tce.warm_start(other, path)
        self.assertEqual(new["one"].random(), old["one"].random())
        self.assertEqual(new["more"][0].random(), old["more"][0].random())
        self.assertSameValues(model.weights, other.weights)

    def test_a_file_without_it_is_no_error(self):
        old, new = (holder(tf.Module, np.random.default_rng()) for _ in range(2))
        path = tf.train.Checkpoint(owner=old).write(self.prefix)
        with self.assertWarnsOnce("no random seed state for owner/rng"):
            tce.Checkpoint(owner=new).read(path, strict=True).assert_consumed()
        del old.rng, old.more
        path = tce.Saver({"owner": old}).save(None, self.prefix)
        with self.assertWarnsOnce("no random seed state for owner/rng"):
            tce.Saver({"owner": new}).restore(None, path)

    def test_another_algorithm_is_refused_before_anything_is_assigned(self):
        old = holder(tf.Module, np.random.default_rng())
        new = holder(tf.Module, np.random.Generator(np.random.Philox()))
        old.weight.assign(1.0)
        with self.assertRaisesRegex(tce.errors.MismatchError, "owner/rng.* PCG64 .* Philox"):
            tce.Checkpoint(owner=new).read(tce.Checkpoint(owner=old).write(self.prefix))
        self.assertEqual(float(new.weight), 0)


class SessionTest(util.TestCase):
    def program(self, session):
        weight, state = tf.Variable(0.0), tce.State(epoch=0, losses=np.zeros(2))
        module = holder(tf.Module, np.random.default_rng())
        session.run(v1.global_variables_initializer())
        named = {"weight": weight, "state": state, "module": module}
        return weight, state, module, tce.Saver({**named, "random": tce.GlobalRandomState()})

    def test_python_state_resumes(self):
        with self.graph_session() as session:
            _, state, module, saver = self.program(session)
            session.graph.finalize()
            state.epoch, state.losses[0] = 3, 0.5
            path = saver.save(session, self.prefix)
            expected = np.random.rand(), random.random(), module.rng.random()
        with self.graph_session() as session, self.assertSilent():
            _, state, module, saver = self.program(session)
            session.graph.finalize()
            saver.restore(session, path)
        self.assertEqual((np.random.rand(), random.random(), module.rng.random()), expected)
        self.assertEqual((state.epoch, list(state.losses)), (3, [0.5, 0]))
        eager = tce.State(epoch=0, losses=np.zeros(2))
        tce.Saver({"state": eager}).restore(None, path)
        self.assertEqual(eager.epoch, 3)

    def test_all_is_restored_or_nothing(self):
        named = {"weight": tf.Variable(1.0), "state": tce.State(epoch=1, losses=np.ones(2))}
        path = tce.Saver(named).save(None, self.prefix)
        with self.graph_session() as session:
            weight, state, _, _ = self.program(session)
            for wrong in [{"other": tce.State()}, {"other": tf.Variable(0.0)}]:
                with self.assertRaisesRegex(tce.errors.MismatchError, "other"):
                    tce.Saver({"weight": weight, "state": state, **wrong}).restore(session, path)
                self.assertEqual((session.run(weight), state.epoch), (0, 0))
            tce.Saver({"state": state}).restore(session, path)
            self.assertEqual((state.epoch, list(state.losses)), (1, [1, 1]))

    def test_tensorflows_saver_refuses_it(self):
        with self.graph_session(), self.assertRaisesRegex(ValueError, "only tce.Saver"):
            v1.train.Saver({"state": tce.State()}, builder=tce.SaverBuilder())


class LostVariablesTest(util.TestCase):
    @util.parameterized.parameters(tf.Module, keras.layers.Identity, tce.Checkpoint)
    def test_a_variable_that_became_a_tensor_is_named_once(self, kind):
        owner = kind()
        owner.mean = tf.Variable(0.0)
        checkpoint = tce.Checkpoint(stats=owner)
        with self.assertSilent():
            owner.mean.assign_add(1.0)
            checkpoint.write(self.prefix)
        owner.mean = owner.mean + 1
        with self.assertWarnsOnce("stats/mean was a variable"):
            checkpoint.write(self.prefix), checkpoint.write(self.prefix)

    def test_a_trained_variable_out_of_reach_is_named_once(self):
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        table, optimizer = tf.Variable([1.0], name="table"), keras.optimizers.Adam()
        optimizer.build([table, *model.weights])
        with self.assertSilent():
            tce.Checkpoint(optimizer=optimizer).write(self.prefix)
            tce.Checkpoint(optimizer=optimizer, model=model, z=[table]).write(self.prefix)
            tce.Saver({"optimizer": optimizer, "model": model}).save(None, self.prefix)
        checkpoint = tce.Checkpoint(optimizer=optimizer, model=model)
        with self.assertWarnsOnce("optimizer trains variables .*: table\\. Add"):
            checkpoint.write(self.prefix), checkpoint.write(self.prefix)


if __name__ == "__main__":
    tf.test.main()
