"""The examples, and the code in the README and the docs. tests/clusters.py runs multi_worker.py."""

import re

import tensorflow as tf

from tests import util

EXAMPLES = util.ROOT / "examples"
PAGES = [util.ROOT / "README.md", *sorted((util.ROOT / "docs").glob("*.md"))]


class ManualTest(util.TestCase):
    def test_code_in_the_pages(self):
        programs = [
            "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)) for page in PAGES
        ]
        self.assertGreater(len(list(filter(None, programs))), 6)
        runner = "import sys\nfor program in sys.argv[1:]: exec(program, {})"
        util.python("-c", runner, programs[0], *programs, cwd=self.dir)  # The first one resumes.
        self.assertIn("ckpt-10.index", self.names(self.dir / "runs" / "a"))

    def test_demo(self):
        text = self.dir / "text"
        text.write_text("It is a text, of sorts. " * 2000)
        output = util.python(EXAMPLES / "demo.py", "--text", text, "--epochs", 6).stdout
        self.assertRegex(output, "(?s)SIGKILL.*resumed from.*identical, bit for bit")

    def test_graph_saver(self):
        for _ in range(2):
            output = util.python(EXAMPLES / "graph_saver.py", self.dir).stdout
        self.assertRegex(output, r"slope (2\.9|3\.0).* .*model-100")


if __name__ == "__main__":
    tf.test.main()
