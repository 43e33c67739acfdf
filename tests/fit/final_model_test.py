"""warm_start from a finished run gives the model that tce.fit returned."""

import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.fit.common import FitCase, small, values
from tests.fit.programs import X, Y

keras = tf.keras


def averaged():
    return small(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.9))


class FinalModelTest(FitCase):
    def loaded(self):
        model = small()
        return model, str(tce.warm_start(model, self.dir / "run"))

    def stamps(self):
        return {path: path.stat().st_mtime_ns for path in (self.dir / "run").iterdir()}

    def test_best_weights(self):
        def train():
            stopper = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
            self.fit(model := small(), epochs=9, validation_data=(X, -Y), callbacks=[stopper])
            return model

        with self.assertSilent():
            model, (live, report), stamps = train(), self.loaded(), self.stamps()
        self.assertSameValues(live.weights, model.weights)
        self.assertRegex(report, "^The run has finished.*final weights")
        self.assertSameValues(train().weights, model.weights)
        self.assertEqual(self.stamps(), stamps)
        self.assertRegex(util.command("ls", self.dir / "run").out, "fit-result .* returned by fit")
        util.flip(util.data_file(self.dir / "run" / "ckpt.fit-result"))
        self.assertFalse(tce.verify(self.dir / "run"))

    def test_more_epochs_go_on_as_one_longer_run(self):
        self.fit(longer := averaged(), "longer", epochs=4)
        self.fit(model := averaged(), epochs=2)
        self.assertSameValues(self.loaded()[0].weights, model.weights)
        self.stop_at((3, 1), model := averaged(), epochs=4)
        self.assertNotIn("finished", self.loaded()[1])
        self.go_on((3, 0), model := averaged(), epochs=4)
        self.assertEqual(values(model), values(longer))
        self.assertSameValues(self.loaded()[0].weights, longer.weights)

    def test_no_file_is_kept_for_the_same_weights(self):
        halve = keras.callbacks.LambdaCallback(
            on_train_end=lambda logs: halve.model.set_weights([w / 2 for w in model.get_weights()])
        )
        self.fit(model := small(), epochs=1, callbacks=[halve])
        self.assertIn("ckpt.fit-result.index", self.names(self.dir / "run"))
        self.fit(model := small(), epochs=2)
        self.assertNotIn("fit-result", str(self.names(self.dir / "run")))
        self.assertSameValues(self.loaded()[0].weights, model.weights)


if __name__ == "__main__":
    tf.test.main()
