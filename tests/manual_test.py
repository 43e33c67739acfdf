"""The examples, and the code in the README and the docs. tests/clusters.py runs multi_worker.py."""

import doctest
import os
import re
import sys

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util

EXAMPLES = util.ROOT / "examples"
PAGES = [util.ROOT / "README.md", *sorted((util.ROOT / "docs").glob("*.md"))]


def code_in(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


class ManualTest(util.TestCase):
    def test_code_in_the_pages(self):
        programs = list(filter(None, map(code_in, PAGES[1:])))
        self.assertGreater(len(programs), 6)
        runner = "import sys\nfor program in sys.argv[1:]: exec(program, {})"
        util.python("-c", runner, *programs, cwd=self.dir)

    def test_the_readme_resumes(self):
        program = code_in(PAGES[0])
        shorter, count = re.subn(r"(epochs=|data\.epoch, )10", r"\g<1>4", program)
        self.assertEqual(count, 2)
        util.python("-c", shorter, cwd=self.dir)
        output = util.python("-c", program, cwd=self.dir).stdout
        self.assertEqual(re.findall(r"Epoch (\d+)/10", output), list(map(str, range(5, 11))))
        self.assertEqual(re.findall(r"epoch (\d+): loss", output), list(map(str, range(4, 10))))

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
        self.assertRegex(done.stdout, r"(?s)Killed after ckpt-[2-9].*identical, bit for bit")

    @util.slow
    def test_fit_classifier(self):
        command = [sys.executable, EXAMPLES / "fit_classifier.py", "{dir}", "--epochs", 3]
        output = util.command("rehearse", "--json", "--", *command)
        self.assertEqual(output.json.get("verdict"), "identical", output)

    def test_graph_saver(self):
        for _ in range(2):
            output = util.python(EXAMPLES / "graph_saver.py", self.dir).stdout
        self.assertRegex(output, r"slope (2\.9|3\.0).* .*model-100")


if __name__ == "__main__":
    tf.test.main()
