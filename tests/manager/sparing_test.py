"""With default settings, a manager, a Saver and fit delete nothing that cannot be made again."""

import contextlib
import itertools
import json
import os
import random
import shutil

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

v1 = tf.compat.v1
WRITERS = ["manager", "background", "stock_manager_ops", "saver", "session", "session_v1"]


class Program:
    """A script with a step and some named values. It saves under the step's number."""

    def __init__(self, case, kind, keep=2, **values):
        self.kind, self.prefix = kind, case.prefix
        self.session = None
        self._context = contextlib.nullcontext
        if kind.startswith(("session", "stock")):
            self.session = v1.Session(graph=tf.Graph())
            case.addCleanup(self.session.close)
            self._context = self._in_graph
        with self._context():
            values = {"step": 0, **(values or {"weight": 1.0})}
            self.variables = {name: tf.Variable(v, name=name) for name, v in values.items()}
            self._run(v1.variables_initializer(self.variables.values()))
            self._make_writer(case.dir, keep)

    def _make_writer(self, directory, keep):
        self.manager = None
        if self.kind in WRITERS[:3]:
            checkpoint = tce.Checkpoint(**self.variables)
            is_async = self.kind == "background"
            self.manager = tce.CheckpointManager(checkpoint, directory, keep, async_save=is_async)
        else:
            version = 1 if self.kind == "session_v1" else 2
            options = {"write_version": version, "sharded": version == 1, "adopt_existing": True}
            self.saver = tce.Saver(self.variables, max_to_keep=keep, **options)

    @contextlib.contextmanager
    def _in_graph(self):
        with self.session.graph.as_default(), self.session.as_default():
            yield

    def _run(self, op):
        return self.session.run(op) if self.session else op

    def set(self, **values):
        with self._context():
            for name, value in values.items():
                self._run(self.variables[name].assign(value))

    def get(self, name):
        return np.asarray(self._run(self.variables[name])).tolist()

    def restore(self, path=None):
        with self._context():
            if self.manager and path is None:
                self.manager.restore_or_initialize()
            elif self.manager:
                self.manager.checkpoint.restore(path).run_restore_ops()
            else:
                self.saver.restore(self.session, path or os.path.dirname(self.prefix))
        return self

    def train(self, steps=1, **values):
        for _ in range(steps):
            step = self.get("step") + 1
            self.set(step=step, **values)
            with self._context():
                if self.manager:
                    self.manager.save(step)
                    self.manager.sync()
                else:
                    self.saver.save(self.session, self.prefix, step)
        return self

    def listed(self):
        prefixes = self.manager.checkpoints if self.manager else self.saver.last_checkpoints
        return [short(os.path.basename(prefix)) for prefix in prefixes]


def short(name):
    """Returns "3.spared" for any file of ckpt-3.spared."""
    return name.split("-")[1].partition(".index")[0].partition(".data")[0].partition(".meta")[0]


class SparingCase(util.TestCase):
    def on_disk(self):
        return sorted({short(name) for name in self.names() if name.startswith("ckpt-")})

    def marks(self):
        rows = util.command("ls", self.dir, "--json").json
        marks = {short(r["name"]): r["spared"] + ["not finite"] * r["non_finite"] for r in rows}
        return {name: found for name, found in marks.items() if found}


class LastFiniteTest(SparingCase):
    @util.parameterized.parameters(WRITERS)
    def test_it_is_spared_until_a_finite_one_follows(self, kind):
        program = Program(self, kind).train(3)
        with self.assertWarnsOnce("ckpt-4.* NaN or infinity in weight.* .*ckpt-3.*, is spared"):
            program.train(3, weight=np.nan)
        self.assertEqual([program.listed(), self.on_disk()], [["5", "6"], ["3", "5", "6"]])
        with self.assertWarnsOnce("ckpt-6.* holds NaN .* last finite one is .*ckpt-3"):
            program = Program(self, kind).restore()
        with self.assertSilent():
            program.train(2)
        self.assertEqual(
            self.marks(), {"3": ["last finite"], "7": ["not finite"], "8": ["not finite"]}
        )
        program.train(weight=1.0)
        self.assertEqual([self.on_disk(), self.marks()], [["8", "9"], {"8": ["not finite"]}])

    @util.parameterized.parameters(WRITERS)
    def test_a_value_that_was_never_finite_is_no_divergence(self, kind):
        values = {"mask": [0, -np.inf], "best": np.inf, "weight": 1.0}
        with self.assertSilent():
            Program(self, kind, **values).train(3)
            program = Program(self, kind, **values).restore().train(2).train(2, best=0.5)
        self.assertEqual(self.on_disk(), ["6", "7"])
        self.assertNotIn("tf-ckpt-spared.json", self.names())
        program.train(2, weight=np.inf)
        self.assertEqual(self.on_disk(), ["7", "8", "9"])

    def test_nor_is_a_mask_that_is_made_later(self):
        program = Program(self, "manager").train()
        program.manager.checkpoint.mask = tf.Variable(-np.inf)
        with self.assertSilent():
            program.train(3)

    @util.parameterized.product(
        dtype=["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float64", "complex64"],
        size=[3, 1 << 15],
        kind=["manager", "session"],
    )
    def test_every_type(self, dtype, size, kind):
        good = np.full([size], 200, tf.as_dtype(dtype).as_numpy_dtype)
        bad = good.copy()
        bad[-1] = np.nan
        Program(self, kind, 1, weight=good).train(2).train(2, weight=bad)
        self.assertEqual(self.on_disk(), ["2", "4"])

    def test_a_run_that_diverged_under_another_program(self):
        weight = tf.Variable(1.0)
        checkpoint = tf.train.Checkpoint(step=(step := tf.Variable(0)), weight=weight)
        manager = tf.train.CheckpointManager(checkpoint, self.dir, 4)
        for value in (1, 1, np.nan, np.nan):
            weight.assign(value)
            manager.save(step.assign_add(1))
        Program(self, "manager", 4).restore().train(5)
        self.assertEqual(self.on_disk(), ["2", "6", "7", "8", "9"])

    def test_one_name_for_every_save(self):
        weight = tf.Variable(1.0)
        saver = tce.Saver({"weight": weight})
        for value in (1, 2, np.nan, np.nan):
            weight.assign(value)
            saver.save(None, self.prefix, write_state=False)
        self.assertEqual(tf.train.load_variable(f"{self.prefix}.spared", "weight"), 2)
        weight.assign(3)
        saver.save(None, self.prefix, write_state=False)
        self.assertEqual([path.name for path in self.dir.glob("*.index")], ["ckpt.index"])

    def test_after_a_rollback_to_it_it_is_pruned_like_any(self):
        program = Program(self, "manager", 1).train(2).train(2, weight=np.nan)
        program.manager.rollback(f"{self.prefix}-2")
        with self.assertSilent():
            program.train(3)
        self.assertEqual(self.on_disk(), ["4.rolled", "5"])

    def test_fit_counts_moving_statistics(self):
        x = np.random.default_rng(0).normal(size=[8, 2]).astype("float32")
        layers = tf.keras.layers
        model = tf.keras.Sequential([tf.keras.Input([2]), layers.BatchNormalization()])
        model.compile("sgd", "mse")

        def data(epoch):
            return tf.data.Dataset.from_tensors((x * (1e20 if epoch == 1 else 1), x))

        with self.assertWarnsOnce("ckpt-2 holds NaN or infinity in .*moving_variance"):
            tce.fit(model, data, epochs=5, directory=self.dir, verbose=0)
        self.assertEqual(self.on_disk(), ["1", "3", "4", "5"])


class EarlierRunTest(SparingCase):
    @util.parameterized.parameters(WRITERS)
    def test_a_script_that_lacks_its_restore(self, kind):
        Program(self, kind, weight=7.0).train(4)
        program = Program(self, kind)
        with self.assertWarnsOnce("restored nothing .*ckpt-1.* the latest.*ckpt-4.* is spared"):
            program.train(3)
        self.assertEqual([program.listed(), self.on_disk()], [["2", "3"], ["2", "3", "4"]])
        with self.assertSilent():
            program = Program(self, kind).restore()
        self.assertEqual(program.get("step"), 3)
        with self.assertWarnsOnce("is now ckpt-4.spared"):
            program.train(4)
        self.assertEqual(
            [self.on_disk(), self.marks()], [["4.spared", "6", "7"], {"4.spared": ["earlier run"]}]
        )
        self.assertRegex(util.command("ls", self.dir).out, "4.spared.* ok, spared: earlier run")
        (prefix,) = [
            r["prefix"] for r in util.command("ls", self.dir, "--json").json if r["spared"]
        ]
        old = Program(self, kind).restore(prefix)
        self.assertEqual([old.get("step"), old.get("weight")], [4, 7])
        self.assertEqual("ckpt-4.spared.meta" in self.names(), kind.startswith("session"))

    @util.parameterized.parameters(WRITERS)
    def test_an_initializer_after_the_restore(self, kind):
        Program(self, kind).train(5)
        program = Program(self, kind).restore()
        program.set(step=0)
        with self.assertWarnsOnce("step has gone back.*ckpt-5.* is spared"):
            program.train(3)
        self.assertEqual(self.on_disk(), ["2", "3", "5"])

    def test_the_step_counts_where_the_numbers_go_on(self):
        for start in (100, 0):
            step = tf.Variable(0)
            manager = tce.CheckpointManager(
                tce.Checkpoint(step=step), self.dir, 1, step_counter=step
            )
            manager.restore_or_initialize()
            for value in range(start, start + 3):
                step.assign(value)
                manager.save()
        rows = util.command("ls", self.dir, "--json").json
        self.assertEqual([(r["name"], r["step"]) for r in rows], [("ckpt-3", 102), ("ckpt-6", 2)])

    def test_of_several_the_furthest_stays(self):
        for trial, steps in enumerate([4, 6, 3, 6, 2]):
            Program(self, "manager", 1, weight=float(trial)).train(steps)
        self.assertEqual(self.on_disk(), ["2", "6"])
        self.assertEqual(Program(self, "manager").restore(f"{self.prefix}-6").get("weight"), 3)

    def test_deleting_its_files_lets_it_go(self):
        Program(self, "manager").train(4)
        program = Program(self, "manager", weight=2.0).train(2)
        for path in self.dir.glob("ckpt-4.*"):
            path.unlink()
        with self.assertSilent():
            program.train(5)
        self.assertEqual([self.on_disk(), self.marks()], [["6", "7"], {}])

    def monitored(self, steps, gain):
        with tf.Graph().as_default():
            step, weight = v1.train.get_or_create_global_step(), tf.Variable(0.0, name="weight")
            train = [step.assign_add(1), weight.assign_add(gain)]
            with v1.train.MonitoredTrainingSession(
                checkpoint_dir=str(self.dir),
                scaffold=v1.train.Scaffold(saver=tce.Saver(max_to_keep=2)),
                save_checkpoint_steps=1,
                save_summaries_steps=None,
                log_step_count_steps=None,
            ) as session:
                for _ in range(steps):
                    session.run(train)

    def test_a_monitored_session_whose_state_file_is_lost(self):
        with self.assertSilent():
            self.monitored(2, 1.0)
            self.monitored(2, 1.0)
        (self.dir / "checkpoint").unlink()
        self.monitored(8, 0.25)
        self.assertEqual(tf.train.load_variable(f"{self.dir}/model.ckpt-4.spared", "weight"), 4)

    def test_a_restore_by_other_means_is_no_new_run(self):
        Program(self, "saver").train(3)
        program = Program(self, "saver")
        tce.Saver(program.variables).restore(None, self.dir)
        with self.assertSilent():
            program.saver.save(None, self.prefix, 3)
            program.train(3)
        self.assertEqual(self.on_disk(), ["5", "6"])

    def test_a_name_without_a_number_is_overwritten(self):
        def job(step):
            tce.Saver({"global_step": tf.Variable(step)}).save(None, self.prefix)

        with self.assertSilent():
            job(5), job(10), job(10)
        with self.assertWarnsOnce("was at step 10, and is overwritten with step 2"):
            job(2)
        self.assertLen(self.names(), 3)

    @util.parameterized.parameters("manager", "saver")
    def test_a_later_checkpoint_that_was_copied_in(self, kind):
        Program(self, kind, weight=7.0).train(6)
        far = shutil.move(self.dir, f"{self.dir}-far")
        self.addCleanup(shutil.rmtree, far)
        Program(self, kind).train(2)
        for name in os.listdir(far):
            if name.startswith("ckpt-"):
                shutil.copy(f"{far}/{name}", self.dir)
        with self.assertWarnsOnce("goes on at number 2.* the later ckpt-6, ckpt-5"):
            program = Program(self, kind).restore()
        program.train(6)
        self.assertEqual(self.on_disk(), ["5.spared", "6.spared", "7", "8"])


class UntakenTest(SparingCase):
    @util.parameterized.parameters(WRITERS)
    def test_a_script_that_has_lost_a_value(self, kind):
        Program(self, kind, weight=1.0, average=2.0).train(3)
        with self.warnings() as said:
            Program(self, kind).restore().train(3)
        self.assertRegex(said[-1], "ckpt-3.* is spared, since .* did not take: average\\.")
        with self.assertSilent():
            Program(self, kind).restore().train(3)
        self.assertEqual(
            [self.on_disk(), self.marks()], [["3", "8", "9"], {"3": ["values not taken"]}]
        )

    def test_values_that_wait_or_have_moved_are_taken(self):
        def start(build, **more):
            model = tf.keras.Sequential([tf.keras.layers.Dense(2)])
            optimizer = tf.keras.optimizers.Adam()
            checkpoint = tce.Checkpoint(model=model, optimizer=optimizer)
            manager = tce.CheckpointManager(checkpoint, self.dir, 1)
            manager.restore_or_initialize()
            if build:
                model.build([None, 2])
                optimizer.build(model.weights)
            if more:
                checkpoint.head = model.layers[0]  # Its keys change.
            manager.save(), manager.save()

        with self.assertSilent():
            start(True), start(False), start(True), start(True, head=True)
        self.assertEqual(self.on_disk(), ["8"])


class LedgerTest(SparingCase):
    def test_an_edited_ledger_deletes_nothing_else(self):
        Program(self, "manager").train(3).train(3, weight=np.nan)
        other = tce.Checkpoint(v=tf.Variable(1)).write(self.dir / "sub" / "ckpt-1")
        path = self.dir / "tf-ckpt-spared.json"
        record = json.loads(path.read_text())
        record["spared"][0][2] = "sub/ckpt-1"
        for edited in [record, *util.with_a_wrong_type(record)][:: 9 if util.IS_FAST else 1]:
            path.write_text(json.dumps(edited))
            with contextlib.suppress(tce.errors.CheckpointError):
                Program(self, "manager").restore().train(weight=1.0)
            self.assertTrue(tce.verify(other).ok)


class NamesTest(util.TestCase):
    def job(self, steps, names=("forger", "critic")):
        weights = [tf.Variable(100 * number) for number in range(len(names))]
        managers = [
            tce.CheckpointManager(tce.Checkpoint(net=weight), self.dir, 2, checkpoint_name=name)
            for name, weight in zip(names, weights, strict=True)
        ]
        for manager in managers:
            manager.restore_or_initialize()
        for _ in range(steps):
            for weight, manager in zip(weights, managers, strict=True):
                weight.assign_add(1)
                manager.save()
        return list(map(int, weights)), managers

    def test_each_restores_and_prunes_its_own(self):
        with self.assertSilent():
            self.job(3)
            values, (forger, critic) = self.job(2)
            self.assertEqual(values, [5, 105])
            self.assertRaisesRegex(
                ValueError, "not of this manager", forger.rollback, critic.checkpoints[0]
            )
            forger.rollback(forger.checkpoints[0])
            self.assertEqual(self.job(0)[0], [4, 105])
        found = sorted(path.stem for path in self.dir.glob("*.index"))
        self.assertEqual(found, ["critic-4", "critic-5", "forger-4", "forger-5.rolled-back"])

    def test_one_that_has_none_restores_anothers_and_says_so(self):
        self.job(3, ["old"])
        with self.assertWarnsOnce("no checkpoint named 'new', so .*old-3 was restored"):
            self.assertEqual(self.job(3, ["new"])[0], [6])
        self.assertLen(list(self.dir.glob("old-*.index")), 2)

    @util.parameterized.parameters(False, True)
    def test_a_manager_keeps_its_directory(self, async_save):
        (self.dir / "data").mkdir()
        with util.working_in(self.dir):
            manager = tce.CheckpointManager(tce.Checkpoint(), "run", 2, async_save=async_save)
            self.assertEqual(manager.save(), os.path.join("run", "ckpt-1"))
            os.chdir("data")
            self.assertTrue(tce.verify(manager.save()).ok)
            self.assertEqual([manager.save()], manager.checkpoints[1:])
            self.assertEqual(manager.restore_or_initialize(), manager.latest_checkpoint)
            self.assertTrue(os.path.samefile(manager.directory, self.dir / "run"))
        self.assertEqual([len(self.names(self.dir / n)) for n in ("data", "run")], [0, 5])


class PropertyTest(util.TestCase):
    """Each save stores a serial number, by which it is found under whatever name."""

    def on_disk(self):
        prefixes = [str(path)[:-6] for path in self.dir.glob("*.index")]
        key = "serial/.ATTRIBUTES/VARIABLE_VALUE"
        return {int(tf.train.load_variable(prefix, key)): prefix for prefix in prefixes}

    def start(self):
        self.step, self.serial, self.weight = tf.Variable(0), tf.Variable(0), tf.Variable(1.0)
        checkpoint = tce.Checkpoint(step=self.step, serial=self.serial, weight=self.weight)
        checkpoint.mask = tf.Variable(-np.inf)
        self.manager = tce.CheckpointManager(
            checkpoint, self.dir, 2, step_counter=self.step, best_metric="acc", keep_unevaluated=1
        )

    @util.parameterized.parameters(util.table(range(16), fast_step=4))
    def test_saves_restarts_rollbacks_reports_and_divergence(self, seed):
        rng, serials = random.Random(seed), itertools.count(1)
        steps, parents, finite, scores = {}, {}, {0: False}, {}  # By serial. 0 is a fresh start.
        earlier = None
        actions = ["save"] * 9 + ["resume", "forget", "roll", "report", "report", "diverge", "heal"]
        self.start()
        for _ in range(60):
            action, before = rng.choice(actions), self.on_disk()
            running = {n: prefix for n, prefix in before.items() if "rolled-back" not in prefix}
            if action == "save" or not running:
                serial, parent = next(serials), int(self.serial)
                if parent == 0 and running:
                    earlier = max(running, key=lambda n: (steps[n], n))
                steps[serial], parents[serial] = int(self.step.assign_add(1)), parent
                finite[serial] = bool(np.isfinite(self.weight))
                self.serial.assign(serial)
                self.manager.save()
                self.assertLessEqual(len(self.manager.checkpoints), 2 + 1 + 1)
                # A finite parent is the last finite one, until this line of saves is finite again.
                ancestor = serial
                while ancestor and not finite[ancestor]:
                    ancestor = parents[ancestor]
                if ancestor in running:
                    self.assertIn(ancestor, self.on_disk())
            elif action in ("resume", "forget"):
                latest = self.manager.latest_checkpoint
                self.start()
                if action == "resume":
                    self.assertEqual(self.manager.restore_or_initialize(), latest)
                    self.assertEqual(before[int(self.serial)], latest)
            elif action == "roll" and int(self.serial):
                line = [int(self.serial)]
                while parents[line[-1]]:
                    line.append(parents[line[-1]])
                self.manager.rollback(running[rng.choice([n for n in line if n in running])])
                self.assertEqual(self.on_disk().keys(), before.keys())
            elif action == "report":
                serial = rng.choice(sorted(running))
                if serial not in scores:
                    tce.Checkpoint().read(running[serial]).expect_partial()
                    tce.report_metrics(
                        running[serial], {"acc": scores.setdefault(serial, rng.random())}
                    )
            elif action in ("diverge", "heal"):
                self.weight.assign(np.nan if action == "diverge" else 1.0)
            found = self.on_disk()
            running = {n: prefix for n, prefix in found.items() if "rolled-back" not in prefix}
            if action == "roll":  # What a score of the abandoned branch displaced is gone.
                scores = {n: score for n, score in scores.items() if n in running}
            if earlier:
                self.assertIn(earlier, found)
            if best := max(scores, key=scores.get, default=None):
                self.assertEqual(tce.best_checkpoint(self.dir), found.get(best))
            self.assertLessEqual(len(running), 2 + 1 + 1 + 2, running)


if __name__ == "__main__":
    tf.test.main()
