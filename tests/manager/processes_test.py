"""A directory is shared by a trainer, its replacement, an evaluator and an exporter."""

import contextlib
import random
import shutil
import subprocess
import sys
import threading
import time
from unittest import mock

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.manager.history_test import value_of
from tests.manager.manager_test import ManagerCase
from tf_ckpt_ext._src.storage import files

NotFound = tce.errors.CheckpointNotFoundError


def advance(manager, count=1, **options):
    for _ in range(count):
        manager.checkpoint.step.assign_add(1)
        path = manager.save(**options)
    manager.sync()
    return path


class StaleWriterTest(ManagerCase):
    def resumed(self, *arguments, **options):
        manager = self.manager(*arguments, **options)
        manager.restore_or_initialize()
        return manager

    @util.parameterized.parameters({}, {"incremental": True})
    def test_a_late_save_does_not_take_the_run_back(self, **options):
        advance(ghost := self.manager(2, **options))
        advance(replacement := self.resumed(), 5)
        with self.assertWarnsOnce("has saved .*ckpt-6 .* own .*ckpt-2 is set aside"):
            advance(ghost, 4)
        self.assertEqual(self.on_disk(), ["4", "4.stale", "5", "5.stale", "6"])
        for latest in (ghost.latest_checkpoint, tf.train.latest_checkpoint(self.dir)):
            self.assertEqual(latest, f"{self.prefix}-6")
        with self.assertSilent():
            self.assertEqual(value_of(self.resumed().latest_checkpoint), 6)
            advance(replacement)

    def test_a_late_background_save_raises_since_its_name_was_wrong(self):
        advance(ghost := self.manager(2, async_save=True))
        advance(self.resumed(), 5)
        with self.assertRaisesRegex(tce.errors.CheckpointError, "is in .*ckpt-2.stale, and not in"):
            advance(ghost)
        self.assertEqual(self.on_disk(), ["2.stale", "4", "5", "6"])

    def test_a_second_job_overwrites_nothing(self):
        first, second = self.resumed(), self.resumed()
        first.checkpoint.step.assign(100)
        path = first.save()
        with self.assertWarnsOnce("ckpt-1.stale"):
            other = advance(second)
        self.assertEqual([value_of(path), value_of(other)], [100, 1])

    def test_one_that_is_ahead_prunes_only_its_own(self):
        first, second = self.resumed(1), self.resumed(1)
        first.save(5)
        with self.assertWarnsOnce("ckpt-5 .*ckpt-7 is now the latest"):
            second.save(7), second.save(8)
        self.assertEqual(self.on_disk(), ["5", "8"])
        advance(self.resumed(1))
        self.assertLen(self.on_disk(), 1)

    @util.parameterized.parameters("restore", "rollback")
    def test_going_back_on_purpose(self, how):
        early = self.manager()
        advance(self.resumed(), 3)
        with self.assertSilent():
            getattr(early.checkpoint if how == "restore" else early, how)(f"{self.prefix}-1")
            self.assertEqual(advance(early), f"{self.prefix}-2")
        self.assertEqual(tf.train.latest_checkpoint(self.dir), f"{self.prefix}-2")

    def test_a_copy_or_another_series_is_no_second_writer(self):
        manager, other = self.manager(), self.manager(checkpoint_name="other")
        with self.assertSilent():
            advance(manager)
            manager.checkpoint.write(f"{self.prefix}-999")
            advance(other, 2)
            self.assertEqual(advance(manager), f"{self.prefix}-2")


class EvaluatorTest(ManagerCase):
    def waiting(self, directory=None):
        return [value_of(path) for path in tce.unevaluated(directory or self.dir, timeout=0)]

    def reports(self):
        return [name.partition(".")[0] for name in self.names() if "report" in name]

    def test_the_backlog_is_kept_and_the_best_by_reports(self):
        options = {"keep_unevaluated": 5, "best_metric": "bleu", "best_mode": "max"}
        with self.assertSilent():
            advance(self.manager(1, **options), 5, metrics={"loss": 1})
            stamps = {path: path.stat().st_mtime_ns for path in self.dir.iterdir()}
            self.assertIsNone(tce.best_checkpoint(self.dir))
            for path in tce.unevaluated(self.dir, timeout=0):
                tce.report_metrics(path, {"bleu": tf.constant(-abs(value_of(path) - 2.0))})
            self.assertEqual(stamps, {path: path.stat().st_mtime_ns for path in stamps})
            (manager := self.manager(1, **options)).restore_or_initialize()
            advance(manager)
        self.assertEqual([self.on_disk(), self.reports()], [["2", "6"], ["ckpt-2"]])
        self.assertEqual(
            {tce.best_checkpoint(self.dir), manager.best_checkpoint}, {f"{self.prefix}-2"}
        )
        self.assertRegex(util.command("ls", self.dir).out, "ckpt-2 .*best +loss=1 bleu=-?0")
        with self.assertWarnsOnce("keep_unevaluated=5 .*ckpt-6"):
            advance(manager, 7)
        self.assertEqual(self.waiting(), [13, 12, 11, 10, 9])

    def test_a_report_counts_only_for_the_checkpoint_that_was_evaluated(self):
        advance(manager := self.manager(), 2)
        evaluator = tce.unevaluated(self.dir, timeout=0)
        tce.report_metrics(next(evaluator), {"bleu": 1})
        path = next(evaluator)
        advance(manager, checkpoint_number=2)
        with self.assertWarnsOnce("overwritten"):
            tce.report_metrics(path, {"bleu": 2})
        self.assertEqual(next(evaluator), path)
        tce.report_metrics(path, {"bleu": 3})
        manager.rollback(f"{self.prefix}-1")
        self.assertRaisesRegex(NotFound, "not recorded", tce.report_metrics, path, {"bleu": 4})
        self.assertEqual([self.waiting(), self.reports()], [[], ["ckpt-1"]])
        advance(manager), advance(manager, checkpoint_number=1)
        self.assertEqual([self.waiting(), self.reports()], [[3, 2], []])

    def test_no_report_lands_on_what_was_overwritten_after_it_was_read(self):
        advance(self.manager())
        path = f"{self.prefix}-1"
        tce.Checkpoint(step=tf.Variable(0)).read(path).expect_partial()
        tce.report_metrics(path, {"a": 1})
        tf.train.Checkpoint(step=tf.Variable(7)).write(path)
        with self.assertWarnsOnce("overwritten"):
            tce.report_metrics(path, {"b": 1})
        self.assertEqual(self.waiting(), [7])
        with self.assertSilent():  # A trainer reports on its own save, which it need not read.
            tce.report_metrics(tce.Checkpoint(step=tf.Variable(8)).write(path), {"b": 1})
        self.assertEqual(self.waiting(), [])

    @util.parameterized.product(saves_per_evaluation=[1.25, 3], backlog=[0, 5])
    def test_a_slow_evaluator_finds_a_late_best(self, saves_per_evaluation, backlog):
        manager = self.manager(5, keep_unevaluated=backlog, best_metric="acc")
        owed, reported = 0, []
        advance(manager)
        for path in tce.unevaluated(self.dir, timeout=0):
            step = value_of(path)
            owed += saves_per_evaluation
            while owed >= 1 and self.step < 40:
                owed -= 1
                advance(manager)
            with contextlib.suppress(NotFound):
                tce.report_metrics(path, {"acc": -abs(step - 33)})
                reported.append(step)
        self.assertEqual(reported[0], 1)
        self.assertBetween(value_of(tce.best_checkpoint(self.dir)), 32, 34)

    def test_pruning_what_has_its_report_does_not_put_an_evaluator_behind(self):
        manager, steps = self.manager(1, keep_unevaluated=9, best_metric="acc"), []
        for _ in range(4):
            advance(manager)
        for path in tce.unevaluated(self.dir, timeout=0):
            steps.append(value_of(path))
            tce.report_metrics(path, {"acc": -steps[-1]})
            if self.step < 8:
                advance(manager)
        self.assertEqual(steps, list(range(1, 9)))

    def test_two_reports_at_one_time_are_both_kept(self):
        path, write = advance(self.manager()), files.write

        def let_the_other_in(*arguments):
            with mock.patch.object(files, "write", write):
                tce.report_metrics(path, {"rouge": 2})
            write(*arguments)

        with mock.patch.object(files, "write", let_the_other_in):
            tce.report_metrics(path, {"bleu": 1})
        for value in range(5):
            tce.report_metrics(path, {"loss": value})
        metrics = util.command("ls", self.dir, "--json").json[0]["metrics"]
        self.assertEqual([metrics, len(self.reports())], [{"bleu": 1, "rouge": 2, "loss": 4}, 3])

    def test_a_report_without_the_best_metric_is_none(self):
        manager = self.manager(1, keep_unevaluated=4, best_metric="bleu", best_mode="max")
        with self.assertWarnsOnce("ckpt-1 lacks the best_metric, 'bleu'.* BLEU"):
            for _ in range(3):
                tce.report_metrics(advance(manager), {"BLEU": 1})
        self.assertEqual(self.waiting(), [1, 2, 3])

    def test_a_report_that_cannot_be_read_spares_its_checkpoint(self):
        manager = self.manager(1, keep_unevaluated=1, best_metric="loss")
        tce.report_metrics(advance(manager), {"loss": 0})
        next(self.dir.glob("*report*")).write_text("{")
        for _ in range(3):
            tce.report_metrics(advance(manager), {"loss": 1})
        self.assertEqual([self.on_disk(), self.waiting()], [["1", "2", "4"], [1]])
        with self.assertRaisesRegex(tce.errors.CorruptCheckpointError, "1 may be the best.*report"):
            tce.best_checkpoint(self.dir)
        tce.report_metrics(f"{self.prefix}-1", {"loss": 0})
        self.assertEqual([value_of(manager.best_checkpoint), self.waiting()], [1, []])

    def test_reports_that_nobody_ranks_by_keep_nothing(self):
        for value in (3, 1, 9, 5, 4):
            (manager := self.manager(2)).restore_or_initialize()
            tce.report_metrics(advance(manager), {"iou": value})
        self.assertEqual(self.on_disk(), ["4", "5"])

    def test_a_best_that_is_overwritten_keeps_its_report(self):
        manager = self.manager(1, keep_unevaluated=1, best_metric="loss")
        tce.report_metrics(advance(manager), {"loss": 0.1})
        tce.report_metrics(advance(manager, checkpoint_number=1), {"loss": 0.5})
        advance(manager, 2)
        self.assertEqual(tce.best_checkpoint(self.dir), f"{self.prefix}-1.best")

    def test_what_is_never_given(self):
        advance(manager := self.manager(9), 5)
        manager.rollback(f"{self.prefix}-4")
        util.flip(util.data_file(f"{self.prefix}-1"))
        whole = (data := util.data_file(f"{self.prefix}-2")).read_bytes()
        data.write_bytes(whole[:9])
        with self.warnings() as said:
            evaluator = tce.unevaluated(self.dir, timeout=0)
            self.assertEqual(value_of(next(evaluator)), 3)
        self.assertLen(said, 2)
        data.write_bytes(whole)
        self.assertEqual(list(map(value_of, evaluator)), [2, 4])

    def test_it_waits_for_a_directory_of_tf_train(self):
        step, folder = tf.Variable(0), self.dir / "later"
        manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=step), folder, 1)
        threading.Timer(0.2, advance, [manager]).start()
        for path in tce.unevaluated(folder, timeout=60):
            tce.report_metrics(path, {"accuracy": value_of(path)})
            if value_of(path) == 3:
                break
            advance(manager)
        self.assertLen(list(folder.glob("*report*")), 1)
        self.assertEqual(tce.best_checkpoint(folder, "accuracy"), path)
        self.assertEqual(self.waiting(self.dir / "never"), [])

    def test_a_copy_keeps_its_reports_and_a_damaged_one_is_made_again(self):
        advance(self.manager(), 2)
        for path in tce.unevaluated(self.dir, timeout=0):
            tce.report_metrics(path, {"a": 1}), tce.report_metrics(path, {"b": 2})
        self.assertIn("a=1 b=2", util.command("ls", self.dir).out)
        copy = shutil.copytree(self.dir, self.dir / "copy", copy_function=shutil.copyfile)
        report = min(copy.glob("ckpt-2*report*"))
        report.write_text('{"metr')
        self.assertEqual(self.waiting(copy), [2])
        report.write_text('{"version": 2}')
        self.assertRaisesRegex(tce.errors.CheckpointError, "later release", self.waiting, copy)

    def test_a_report_that_fails_leaves_nothing_behind_for_good(self):
        path = advance(manager := self.manager(1))
        with mock.patch("os.replace", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, tce.report_metrics, path, {"a": 1})
        self.assertEqual(self.waiting(), [1])
        advance(manager)
        self.assertEmpty(self.reports())

    def test_misuse(self):
        path = advance(self.manager(), metrics={"score": 1})
        for pattern, call in {
            "whole run": lambda: tce.report_metrics(self.dir, {"a": 1}),
            "convert": lambda: tce.report_metrics(path, {"a": "high"}),
            "not a directory": lambda: tce.unevaluated(path),
            "timeout": lambda: tce.unevaluated(self.dir, timeout=-1),
            "no best_metric.*score": lambda: tce.best_checkpoint(self.dir),
            "no metric 'scor'": lambda: tce.best_checkpoint(self.dir, "scor"),
            "Pass mode=": lambda: tce.best_checkpoint(self.dir, "score"),
            "must be a count": lambda: self.manager(keep_unevaluated=-1),
        }.items():
            self.assertRaisesRegex(ValueError, pattern, call)

    @util.slow
    def test_killing_either_process(self):
        rng, running = random.Random(0), {}

        def start(role):
            command = [sys.executable, "-c", PROGRAM, role, str(self.dir)]
            running[role] = subprocess.Popen(command, env=util.environment(), stdin=subprocess.PIPE)
            self.addCleanup(running[role].communicate)
            self.addCleanup(running[role].kill)

        def count(role):
            log = self.dir / f"{role}.log"
            return len(log.read_text().split()) if log.exists() else 0

        start("train"), start("evaluate")
        for role in ("train", "evaluate"):
            while count(role) < 4:
                self.assertIsNone(running[role].poll())
                time.sleep(rng.uniform(0, 0.05))
            running[role].kill(), running[role].wait(), start(role)
        self.assertEqual([process.wait(300) for process in running.values()], [0, 0])
        evaluated = set(map(int, (self.dir / "evaluate.log").read_text().split()))
        self.assertEqual([evaluated, self.waiting()], [set(range(1, 31)), []])
        self.assertEqual(value_of(tce.best_checkpoint(self.dir)), 7)


PROGRAM = """
import sys, time, tensorflow as tf, tf_ckpt_ext as tce
role, directory = sys.argv[1:]
checkpoint = tce.Checkpoint(step=(step := tf.Variable(0)))
def log():
    print(int(step), file=open(f"{directory}/{role}.log", "a"), flush=True)
if role == "train":
    options = {"keep_unevaluated": 31, "best_metric": "loss"}
    manager = tce.CheckpointManager(checkpoint, directory, 1, **options)
    manager.restore_or_initialize()
    while step < 30:
        step.assign_add(1), manager.save(), log(), time.sleep(0.02)
else:
    for path in tce.unevaluated(directory):
        checkpoint.restore(path), log(), time.sleep(0.02)
        tce.report_metrics(path, {"loss": abs(int(step) - 7)})
        if step == 30:
            break
"""


if __name__ == "__main__":
    tf.test.main()
