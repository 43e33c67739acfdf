"""The examples, and the code in the README and the docs. tests/clusters.py runs multi_worker.py."""

import doctest
import itertools
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

EXAMPLES = util.ROOT / "examples"
PAGES = [util.ROOT / "README.md", *sorted((util.ROOT / "docs").glob("*.md"))]
RECORDS_LOOP = """
import sys, time, keras, tensorflow as tf, tf_ckpt_ext as tce
records, run = sys.argv[1:]
rows = tf.data.TFRecordDataset(records, "GZIP").map(lambda r: tf.io.parse_tensor(r, tf.float32))
tce.save_dataset(rows.map(lambda row: tf.reshape(row, [3])), run + "/rows")
data = tce.ResumableDataset(tce.load_dataset(run + "/rows").shuffle(20, seed=1).batch(4))
model, optimizer = keras.layers.Dense(3), keras.optimizers.Adam()
checkpoint = tce.Checkpoint(model=model, optimizer=optimizer, data=data)
manager = tce.CheckpointManager(checkpoint, run, 2)
manager.restore_or_initialize()
for epoch in range(data.epoch, 3):
    for x in data:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - x) ** 2)
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        print(f"step {int(optimizer.iterations)}: {loss:.9f}", flush=True)
        if optimizer.iterations % 20 == 0:
            manager.save()
        time.sleep(0.03)
"""


def code_in(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


class ManualTest(util.TestCase):
    def test_code_in_the_pages(self):
        programs = list(filter(None, map(code_in, PAGES[1:])))
        self.assertGreater(len(programs), 6)
        runner = "import sys\nfor program in sys.argv[1:]: exec(program, {})"
        util.python("-c", runner, *programs, cwd=self.dir)

    def test_links(self):
        for page in PAGES:
            for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
                path = page.parent / target if target else page
                if path.suffix == ".md" and path.name != "CHANGELOG.md":
                    titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
                    anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                    self.assertIn(anchor, ["", *anchors], page)

    def test_the_readme_resumes(self):
        program = code_in(PAGES[0])
        shorter, count = re.subn(r"(epochs=|data\.epoch, )10", r"\g<1>4", program)
        self.assertEqual(count, 2)
        util.python("-c", shorter, cwd=self.dir)
        output = util.python("-c", program, cwd=self.dir).stdout
        self.assertEqual(re.findall(r"Epoch (\d+)/10", output), list(map(str, range(5, 11))))
        self.assertEqual(re.findall(r"epoch (\d+): loss", output), list(map(str, range(4, 10))))
        self.assertIn("ckpt-2.index", self.names(self.dir / "runs/iterator"))
        self.assertEqual(tf.train.load_variable(f"{self.dir}/runs/session", "total"), 3)

    def test_docstrings(self):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.dir)
        names = {"keras": tf.keras, "np": np, "tce": tce, "tf": tf}
        public = [getattr(tce, name) for name in tce.__all__ if name != "rnn"]
        for obj in [*public, *(getattr(tce.rnn, name) for name in tce.rnn.__all__)]:
            self.assertIn(">>> ", obj.__doc__, obj)
            report = []
            for test in doctest.DocTestFinder().find(obj, globs=names):
                self.assertNotIn("stock", test.docstring.lower() * ("._" not in test.name))
                doctest.DocTestRunner(False, False, doctest.ELLIPSIS).run(test, out=report.append)
            self.assertEqual("".join(report), "")

    def test_demo(self):
        text = self.dir / "text"
        text.write_text("It is a text, of sorts. " * 2000)
        done = util.python(EXAMPLES / "demo.py", "--text", text, "--epochs", 3)
        self.assertRegex(done.stdout, r"(?s)Stopped after ckpt-[2-9].*identical, bit for bit")

    @util.slow
    def test_fit_classifier(self):
        command = [sys.executable, EXAMPLES / "fit_classifier.py", "{dir}", "--epochs", 3]
        output = util.command("rehearse", "--json", "--", *command)
        self.assertEqual(output.json.get("verdict"), "identical", output)

    def text(self):
        lines = (f"line {n * n} of a text\n" + "\n" * (n % 7 == 0) for n in range(90))
        (self.dir / "text").write_text("".join(lines))
        return self.dir / "text"

    def killed_and_resumed(self, command, last_line):
        """Returns the lines of a whole run, and of a copy of it that was killed and went on."""
        if util.IS_FAST:
            self.skipTest("It starts processes.")
        run, copy = self.dir / "run", self.dir / "copy"
        arguments = [sys.executable, *map(str, command(run))]
        with subprocess.Popen(
            arguments, env=util.environment(), stdout=subprocess.PIPE, text=True
        ) as process:
            before = list(itertools.takewhile(lambda x: last_line not in x, process.stdout))
            process.kill()
        shutil.copytree(run, copy)
        return before, [util.python(*command(path)).stdout.splitlines(True) for path in (run, copy)]

    def test_graph_saver(self):
        text = self.text()
        before, (resumed, again) = self.killed_and_resumed(
            lambda run: [EXAMPLES / "graph_saver.py", text, run, 70], "step 36:"
        )
        self.assertRegex(resumed[0], "step 21:")
        self.assertEqual((resumed[:15], resumed), (before[20:], again))
        ids, results = np.ones([1, 24]), []
        with self.graph_session() as session:
            frozen = (self.dir / "run/frozen.pb").read_bytes()
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(frozen), name="")
            results.append(session.run("logits:0", {"ids:0": ids}))
        with self.graph_session() as session:
            tf.compat.v1.saved_model.load(session, ["serve"], str(self.dir / "copy/export"))
            results.append(session.run("logits:0", {"ids:0": ids}))
        self.assertAllClose(*results)

    def test_an_eager_loop_over_records_through_a_snapshot(self):
        with tf.io.TFRecordWriter(str(self.dir / "records"), "GZIP") as writer:
            for n in range(60):
                writer.write(tf.io.serialize_tensor(tf.fill([3], n / 60)).numpy())
        before, (resumed, again) = self.killed_and_resumed(
            lambda run: ["-c", RECORDS_LOOP, self.dir / "records", run], "step 29:"
        )
        self.assertRegex(resumed[0], "step 21:")
        self.assertEqual((resumed[:8], resumed), (before[20:], again))
        self.assertRegex(resumed[-1], "step 45:")


if __name__ == "__main__":
    tf.test.main()
