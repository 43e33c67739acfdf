"""What other processes see of a run of tce.fit."""

import shutil

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import FitCase, small

keras = tf.keras


class WatchingTest(FitCase):
    def test_an_evaluator_decides_what_is_best(self):
        options = {
            "max_to_keep": 1,
            "keep_unevaluated": 9,
            "best_metric": "bleu",
            "best_mode": "max",
        }
        with self.assertSilent():
            self.fit(small(), epochs=3, manager_options=options)
            for score, path in zip(
                [1, 3, 2], tce.unevaluated(self.dir / "run", timeout=0), strict=True
            ):
                tce.report_metrics(path, {"bleu": score})
            self.go_on((3, 0), small(), epochs=4, manager_options=options)
        self.assertEqual(tce.best_checkpoint(self.dir / "run"), str(self.dir / "run" / "ckpt-12"))
        self.assertLen(list(self.dir.glob("run/*.index")), 2)

    def test_ls(self):
        def ls(name=""):
            return util.command("ls", self.dir / name).out

        self.stop_at((1, 5), small(), "folds/2", epochs=3, save_freq=4)
        self.assertIn("tce.fit: epoch 2 of 3, unfinished.", ls("folds/2"))
        self.assertNotIn("resume", ls("folds/2"))
        shutil.copytree(self.dir / "folds/2", self.dir / "folds/10")
        self.go_on((1, 2), small(), "folds/2", epochs=3)
        self.assertIn("3 of 3, finished.\nThe check of the last resume: identical.", ls("folds/2"))
        stopper = keras.callbacks.EarlyStopping("loss", min_delta=99)
        self.go_on((1, 2), small(loss="mae"), "folds/10", epochs=9, callbacks=[stopper])
        self.assertRegex(
            ls(),
            r"folds/2 +ckpt-18 +epoch 3 of 3, finished +identical.*loss=.*\n"
            r".*folds/10 .* of 9, stopped by EarlyStopping +DIFFERS",
        )
        self.assertEqual(util.command("ls", self.dir, "--json").json[0]["fit"]["epochs"], 3)


if __name__ == "__main__":
    tf.test.main()
