"""A run's history: the best is never lost, NaN replaces nothing, and a rollback sticks."""

import contextlib
import itertools
import os
import random
import shutil
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.manager.manager_test import ManagerCase


def value_of(prefix):
    return int(tf.train.load_variable(str(prefix), "step/.ATTRIBUTES/VARIABLE_VALUE"))


class ModelTest(ManagerCase):
    @util.parameterized.parameters(range(12))
    def test_what_must_be_on_disk(self, seed):
        """Each save stores a serial number, by which it is found under whatever name."""
        rng, serials = random.Random(seed), itertools.count(1)
        losses, aside, milestones = {}, set(), {}  # By serial.

        def on_disk():
            return {value_of(p := str(path)[:-6]): p for path in self.dir.glob("*.index")}

        def start():
            metric = rng.choice(["loss", "loss", "other", None]) if losses else "loss"
            manager = self.manager(
                rng.randint(1, 3), best_metric=metric, best_mode="min", keep_every_n_steps=5
            )
            if rng.random() < 0.8:
                manager.restore_or_initialize()
            return manager, metric

        manager, metric = start()
        for _ in range(40):
            action, before = rng.choice(["save"] * 6 + ["start", "back", "roll", "lose"]), on_disk()
            running = {n: p for n, p in before.items() if n not in aside}
            if action == "save" or not running:
                serial, loss = next(serials), rng.random()
                self.step.assign(serial)
                is_scored = rng.random() < 0.7 or not losses
                path = manager.save(metrics={"loss": loss, "other": -loss} if is_scored else None)
                losses.update({serial: loss} if is_scored else {})
                self.assertEqual(value_of(tf.train.latest_checkpoint(self.dir)), serial)
                milestones = {n: p for n, p in milestones.items() if p != path}  # Overwritten.
                if serial % 5 == 0:
                    milestones[serial] = path
            elif action == "start":
                manager, metric = start()
            elif action == "back":
                manager.checkpoint.restore(rng.choice(sorted(running.values())))
            elif action == "roll":
                target = rng.choice(sorted(running))
                manager.rollback(running[target])
                self.assertEqual(on_disk().keys(), before.keys())
                self.assertEqual(
                    [int(self.step), value_of(tce.latest_checkpoint(self.dir))], [target] * 2
                )
                aside = {n for n, prefix in on_disk().items() if ".rolled-back" in prefix}
                milestones = {n: p for n, p in milestones.items() if os.path.exists(p + ".index")}
                losses = {n: loss for n, loss in losses.items() if n in before and n not in aside}
            else:
                (self.dir / "checkpoint").unlink(missing_ok=True)
                manager, metric = start()
            found = on_disk()
            self.assertContainsSubset(aside, found)
            self.assertContainsSubset(milestones.values(), found.values())
            if losses:
                best = self.manager_of_another_process().best_checkpoint
                self.assertEqual(value_of(best), min(losses, key=losses.get))

    @util.parameterized.parameters(range(6))
    def test_with_a_second_writer_and_an_evaluator(self, seed):
        rng, serials = random.Random(seed), itertools.count(1)
        scores, writers, owners = {}, [None, None], {}  # The last has each serial's manager.

        def on_disk():
            found = {value_of(p := str(path)[:-6]): p for path in self.dir.glob("*.index")}
            return {serial: path for serial, path in found.items() if ".stale" not in path}

        for _ in range(50):
            action, who = rng.choice(["save"] * 5 + ["start", "evaluate"]), rng.randrange(2)
            before, latest = on_disk(), tce.latest_checkpoint(self.dir)
            if action == "start" or writers[who] is None:
                writers[who] = self.manager(1, best_metric="loss", keep_unevaluated=99)
                self.assertEqual(writers[who].restore_or_initialize(), latest)
                owners.update({serial: {*owners[serial], writers[who]} for serial in before})
            elif action == "evaluate":
                for path in itertools.islice(tce.unevaluated(self.dir, timeout=0), 4):
                    self.assertNotIn(value_of(path), scores)
                    tce.report_metrics(
                        path, {"loss": scores.setdefault(value_of(path), rng.random())}
                    )
            else:
                writers[who].checkpoint.step.assign(serial := next(serials))
                self.assertEqual(value_of(writers[who].save()), serial)
                owners[serial] = {writers[who]}
                numbers = [
                    int(p.rpartition("-")[2])
                    for p in (latest or "-0", tce.latest_checkpoint(self.dir))
                ]
                self.assertEqual(numbers, sorted(numbers))
            for gone in before.keys() - on_disk().keys():
                self.assertTrue(gone in scores and writers[who] in owners[gone])
            if scores:
                self.assertEqual(
                    value_of(tce.best_checkpoint(self.dir)), min(scores, key=scores.get)
                )

    def manager_of_another_process(self):
        return tce.CheckpointManager(tce.Checkpoint(), self.dir, 1, best_metric="loss")


class BestTest(ManagerCase):
    def series(self, **options):
        manager = self.manager(2, best_metric="loss", **options)
        for loss in (0.9, 0.1, 0.7, 0.6):
            self.train(manager, metrics={"loss": loss})
        return manager

    def test_a_step_saved_again_without_metrics(self):
        manager = self.series()
        manager.save(2)
        self.train(manager, 3, metrics={"loss": 1})
        self.assertEqual(value_of(manager.best_checkpoint), 2)
        self.train(manager, 2, metrics={"loss": 0})
        self.assertEqual(self.on_disk(), ["10", "9"])

    def test_one_that_was_still_being_copied(self):
        self.series()
        data = util.data_file(f"{self.prefix}-2")
        whole = data.read_bytes()
        data.write_bytes(whole[:10])
        manager = self.manager(1, best_metric="loss")
        manager.restore_or_initialize()
        self.train(manager, 2, metrics={"loss": 1})
        data.write_bytes(whole)
        self.assertEqual(value_of(manager.best_checkpoint), 2)

    def test_a_damaged_best_is_never_replaced_by_another(self):
        manager = self.series()
        os.truncate(f"{self.prefix}-3.index", 9)
        self.assertEqual(value_of(tce.best_checkpoint(self.dir)), 2)
        os.truncate(f"{self.prefix}-2.index", 9)
        for _ in range(3):
            for find in (lambda: manager.best_checkpoint, lambda: tce.best_checkpoint(self.dir)):
                with self.assertRaisesRegex(tce.errors.CorruptCheckpointError, "2 may be the best"):
                    find()
            self.train(manager, metrics={"loss": 0.5})

    def test_the_best_are_different_steps(self):
        manager = self.manager(1, best_metric="loss", keep_best=2)
        for step, loss in [(1, 0.3), (2, 0.1), (2, 0.2), (3, 0.9), (4, 0.9)]:
            manager.save(self.step.assign(step), metrics={"loss": loss})
        self.assertEqual(self.on_disk(), ["1", "2.best", "4"])

    def kept_as_best(self, metric, checkpoint=None, **options):
        """Returns the value of the metric, of 1, 2 and 3, that a new manager takes for the best."""
        checkpoint = checkpoint or tce.Checkpoint()
        manager = tce.CheckpointManager(checkpoint, self.dir, 1, best_metric=metric, **options)
        manager.restore_or_initialize()
        for value in (1, 3, 2):
            manager.save(metrics={metric: value})
        (row,) = [row for row in util.command("ls", self.dir, "--json").json if row["best"]]
        self.assertEqual({manager.best_checkpoint, tce.best_checkpoint(self.dir)}, {row["prefix"]})
        return row["metrics"][metric]

    @util.parameterized.parameters(
        *[("val_accuracy", 3), ("Val/AUC", 3), ("val_loss", 1), ("iou_loss", 1), ("rmse", 1)],
        *[("bleu", None), ("neg_loss", None), ("accuracy_drop", None), ("error_recall", None)],
    )
    def test_the_mode_goes_by_a_name_that_leaves_no_doubt(self, metric, best):
        if best is None:
            self.assertRaisesRegex(ValueError, "Pass best_mode=", self.kept_as_best, metric)
        else:
            self.assertEqual(self.kept_as_best(metric), best)

    def test_the_mode_of_a_keras_metric_comes_before_its_name(self):
        checkpoint = tce.Checkpoint(metric=tf.keras.metrics.AUC(name="error"))
        self.assertEqual(self.kept_as_best("val_error", checkpoint), 3)

    def test_a_new_mode_replaces_the_recorded_one(self):
        for mode, best in [("min", 1), ("auto", 1), ("max", 3), ("auto", 3)]:
            self.assertEqual(self.kept_as_best("score", best_mode=mode), best)
        self.assertLen(self.on_disk(), 2)

    def test_the_default_of_release_0_3_does_not_hold_for_an_accuracy(self):
        manager = self.manager(3, best_metric="acc", best_mode="min")
        old = '{"version": 1, "rankings": [["acc", "min", 1]], "keep_every_n_steps": null}'
        for value in (1, 3, 2):
            util.rewrite(self.train(manager, metrics={"acc": value}), "_TF_CKPT_EXT/retention", old)
        self.assertEqual(tce.best_checkpoint(self.dir), f"{self.prefix}-2")
        self.assertEqual(self.manager(best_metric="acc").best_checkpoint, f"{self.prefix}-2")

    def test_a_plain_save_into_the_directory(self):
        evaluator = self.manager(best_metric="loss")
        self.series().checkpoint.save(self.prefix)
        self.assertEqual(value_of(evaluator.best_checkpoint), 2)

    def test_the_best_of_release_0_1_survives_a_run_without_best_metric(self):
        shutil.copytree(
            util.ROOT / "tests/golden/0.1/metrics",
            self.dir,
            dirs_exist_ok=True,
            copy_function=shutil.copyfile,
        )
        self.dir.chmod(0o700)
        self.manager(1).save(7)
        self.assertIn("1", self.on_disk())

    def test_the_recorded_ranking_holds(self):
        for metric, mode, best in [
            ("accuracy", "max", 2),
            ("loss", "min", 3),
            ("accuracy", "max", 2),
        ]:
            manager = self.manager(1, best_metric=metric, best_mode=mode)
            manager.restore_or_initialize()
            for accuracy, loss in [(0.1, 3), (0.9, 2), (0.2, 1)]:
                self.train(manager, metrics={"accuracy": accuracy, "loss": loss})
            self.assertEqual(value_of(tce.best_checkpoint(self.dir)), best)
        with self.assertSilent():
            self.assertEqual(value_of(self.manager(best_metric="accuracy").best_checkpoint), 2)
        self.assertEqual(value_of(tce.best_checkpoint(self.dir, "accuracy", "min")), 3)

    @util.parameterized.parameters(
        ("1", ["1", "2.rolled-back", "3.best.rolled-back", "3.rolled-back"]),
        ("3.best", ["1", "2", "3.best", "3.rolled-back"]),
        ("3", ["1", "2", "3", "3.best"]),
    )
    def test_a_rollback_knows_the_age_of_a_best_that_was_overwritten(self, target, expected):
        manager = self.manager(9, best_metric="loss")
        for number, loss in [(1, 0.9), (2, 0.8), (3, 0.1), (3, 0.5)]:
            manager.save(number, metrics={"loss": loss})
        manager.rollback(f"{self.prefix}-{target}")
        self.assertEqual(self.on_disk(), expected)

    def test_ls_marks_them(self):
        self.series().rollback(f"{self.prefix}-3")
        pattern = "4.rolled-back .*ok, set aside.*\n.*ckpt-2 .*ok, best.*\n.*ckpt-3 .*ok, latest"
        self.assertRegex(util.command("ls", self.dir).out, pattern)


class FiniteTest(util.TestCase):
    @util.parameterized.product(
        async_save=[False, True],
        size=[3, 1 << 15],
        case=[(tf.float32, np.nan), (tf.float16, -np.inf), (tf.bfloat16, np.inf)],
    )
    def test_a_diverged_run_replaces_nothing(self, async_save, size, case):
        dtype, bad = case
        weight = tf.Variable(tf.fill([size], tf.constant(60_000, dtype)), name="kernel")
        checkpoint = tce.Checkpoint(w=weight, mask=tf.Variable(-np.inf, trainable=False))
        manager = tce.CheckpointManager(
            checkpoint, self.dir, 1, require_finite=True, async_save=async_save
        )
        good = manager.save()
        manager.sync()
        before = self.names()
        weight[-1].assign(tf.constant(bad, dtype))
        with self.assertRaisesRegex(tce.errors.NonFiniteError, "infinity: kernel at w. .*ckpt-1"):
            manager.save(), manager.sync()
        self.assertEqual(self.names(), before)
        with contextlib.suppress(tce.errors.NonFiniteError):
            manager.save()
        manager.rollback(good)
        self.assertEqual(manager.save(), f"{self.prefix}-2")
        manager.sync()

    def test_in_a_session(self):
        with self.graph_session() as session:
            checkpoint = tce.Checkpoint(w=tf.Variable(np.nan))
            session.run(checkpoint.w.initializer)
            manager = tce.CheckpointManager(checkpoint, self.dir, 1, require_finite=True)
            self.assertRaises(tce.errors.NonFiniteError, manager.save)


class ScheduleTest(ManagerCase):
    def saved_steps(self, manager, count):
        return [
            int(self.step) for _ in range(count) if self.train(manager, checkpoint_number=self.step)
        ]

    @util.parameterized.parameters(False, True)
    def test_the_interval_starts_again_from_the_restored_step(self, by_rollback):
        manager = self.manager(9, checkpoint_interval=10)
        self.assertEqual(self.saved_steps(manager, 35), [1, 11, 21, 31])
        (manager.rollback if by_rollback else manager.checkpoint.restore)(f"{self.prefix}-11")
        self.assertEqual(self.saved_steps(manager, 25), [21, 31])

    @util.parameterized.parameters((None, [3, 6, 9]), (2, [1, 3, 5, 7, 9]), (5, [1, 4, 7, 10]))
    def test_the_clock(self, interval, expected):
        self.step = tf.Variable(0)
        with mock.patch("time.monotonic", lambda: 10.0 * int(self.step)):
            manager = self.manager(checkpoint_interval=interval, save_every_seconds=25)
            self.assertEqual(self.saved_steps(manager, 10), expected)

    def test_keep_every_n_steps_counts_steps_whatever_the_numbers(self):
        manager = self.manager(1, checkpoint_interval=10, keep_every_n_steps=50)
        self.train(manager, 160)
        self.assertEqual(
            sorted(value_of(f"{self.prefix}-{n}") for n in self.on_disk()), [51, 101, 151]
        )

    def test_keep_every_n_steps_across_restarts(self):
        for numbers, every in [
            ([3, 7, 11, 13], 10),
            ([19, 31, 32], 10),
            ([35, 40], 10),
            ([41, 50, 51], None),
        ]:
            manager = tce.CheckpointManager(tce.Checkpoint(), self.dir, 1, keep_every_n_steps=every)
            for number in numbers:
                manager.save(number)
        self.assertEqual(self.on_disk(), ["11", "31", "40", "51"])


class RollbackTest(ManagerCase):
    def test_no_fallback_picks_the_abandoned_branch(self):
        manager = self.manager(5)
        self.train(manager, 4)
        manager.rollback(f"{self.prefix}-2")
        self.assertEqual(tf.train.latest_checkpoint(self.dir), f"{self.prefix}-2")
        (self.dir / "checkpoint").unlink()
        util.flip(util.data_file(f"{self.prefix}-2"))
        self.assertEqual(self.manager().restore_or_initialize(), f"{self.prefix}-1")

    def test_a_refused_rollback_changes_nothing(self):
        manager = self.manager()
        self.train(manager, 2)
        before, elsewhere = self.names(), manager.checkpoint.write(self.dir / "other" / "m")
        util.flip(util.data_file(f"{self.prefix}-1"))
        self.assertRaises(tce.errors.CorruptCheckpointError, manager.rollback, f"{self.prefix}-1")
        self.assertRaisesRegex(ValueError, "not in this manager's", manager.rollback, elsewhere)
        self.assertRaisesRegex(ValueError, "is None", manager.rollback, None)
        self.assertEqual((self.names(), int(self.step)), ([*before, "other"], 2))


if __name__ == "__main__":
    tf.test.main()
