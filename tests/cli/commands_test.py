"""The tf-ckpt command."""

import os
import unittest
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import util
from tests.util import command


class CommandTest(util.TestCase):
    def save(self, name, **values):
        variables = {key: tf.Variable(value) for key, value in values.items()}
        return tce.Saver(variables).save(None, self.dir / name)

    def test_ls(self):
        manager = tce.CheckpointManager(tce.Checkpoint(v=tf.Variable(1.0)), self.dir, 5)
        manager.save(9, metrics={"loss": 0.25}), manager.save(10, metrics={"loss": np.nan})
        result = command("ls", self.dir)
        self.assertEqual(result.code, 0)
        self.assertRegex(
            result.out, r"ckpt-9 +9  \d{4}-.* KiB  ok +loss=0.25\nckpt-10 +10 .*ok, latest"
        )
        util.data_file(f"{self.prefix}-10").unlink()
        result = command("ls", self.dir, "--json")
        self.assertEqual(
            (result.code, [row["state"] for row in result.json]), (1, ["ok", "damaged"])
        )

    def test_a_variable_by_its_own_name_and_rarer_types(self):
        def save(name, *values):
            names = ["flags", "wave", "lost", "text", "重み"]
            variables = [tf.Variable(v, name=n) for n, v in zip("abcde", values, strict=True)]
            return tce.Checkpoint(**dict(zip(names, variables, strict=True))).write(self.dir / name)

        first = save("first", [True], [1j], [np.nan], [b"\xff"], 1)
        second = save("second", [False], [3j], [np.nan], [b"\xff"], 1.0)
        self.assertEqual(
            command("show", first, "--tensor", "d", "--json").json["values"], ["\\xff"]
        )
        rows = command("show", first, "--stats", "--filter", "^[abc]$", "--json").json["tensors"]
        self.assertEqual([(r["max"], r["nans"]) for r in rows], [(1, 0), (None, 1), (None, None)])
        self.assertRegex(
            command("diff", first, second).out,
            r"flags.* difference 1 .*\nwave.* difference 2 .*\n重み\S* +dtype int32 -> float32",
        )
        result = command("show", first, "--tensor", "z", "--json")
        self.assertEqual((result.code, list(result.json)), (2, ["error"]))

    def test_show(self):
        path = self.save(
            "m",
            w=[[1.0, np.nan], [3.0, 8.0]],
            s=["a"],
            h=tf.ones([2], tf.bfloat16),
            **{"e\x1b[2J": 1},
        )
        rows = command("show", path, "--stats", "--filter", "^[wh]", "--json").json["tensors"]
        stats = {"min": 1, "max": 8, "mean": 4, "nans": 1}
        self.assertEqual(
            rows[1], {"name": "w", "dtype": "float32", "shape": [2, 2], "size": 16, **stats}
        )
        self.assertEqual(rows[0]["mean"], 1)
        lines = command("show", path).out.splitlines()
        self.assertRegex(lines[1], r"^e\\x1b\[2J  int32")
        self.assertEqual(lines[0].index("DTYPE"), lines[4].index("float32"))
        self.assertEqual(
            command("show", path, "--tensor", "w", "--json").json["values"], [[1, "nan"], [3, 8]]
        )
        self.assertEqual(command("show", path, "--tensor", "s").out, "[b'a']\n")
        self.assertEqual(command("show", path, "--tensor", "nothing").code, 2)

    def test_diff(self):
        big = np.int64(2**60)
        a = self.save(
            "a", same=[np.nan], gone=1, shape=[1], value=[1.0, 2.0], text="x", big=big, nan=1.0
        )
        b = self.save(
            "b",
            same=[np.nan],
            new=1,
            shape=[1, 2],
            value=[1.5, 0.0],
            text="y",
            big=big + 1,
            nan=np.nan,
        )
        self.assertEqual(command("diff", a, a)[:2], (0, "identical\n"))
        result = command("diff", a, b, "--json")
        self.assertEqual(
            (result.code, result.json["added"], result.json["removed"]), (1, ["new"], ["gone"])
        )
        changes = {row.pop("name"): row.popitem()[1] for row in result.json["changed"]}
        self.assertEqual(
            changes, {"big": 1, "nan": "nan", "shape": [[1], [2]], "text": None, "value": 2}
        )
        self.assertRegex(command("diff", a, b).out, r"shape +shape \[1\] -> \[2\]")

    def test_diff_names_variables(self):
        weight = tf.Variable(1.0, name="gain")
        first = tce.Checkpoint(w=weight).write(self.prefix)
        weight.assign(3.0)
        second = tce.Checkpoint(w=weight).write(self.prefix + "2")
        self.assertRegex(command("diff", first, second).out, "largest difference 2 +gain")

    def test_iterators_are_shown_and_not_compared(self):
        iterator = iter(tf.data.Dataset.range(5))
        first = tce.Checkpoint(it=iterator).write(self.prefix)
        next(iterator)
        second = tce.Checkpoint(it=iterator).write(self.prefix + "2")
        self.assertEqual(command("diff", first, first)[:2], (0, "identical\n"))
        self.assertRegex(command("diff", first, second).out, "^identical, but .* not compared")
        self.assertIn("variant", command("show", first, "--stats").out)

    def test_exit_codes_in_a_real_process_that_is_quiet(self):
        path = self.save("m", v=1.0)

        def run(*words, code):
            return util.python("-m", "tf_ckpt_ext", *words, code=code, TF_CPP_MIN_LOG_LEVEL="0")

        self.assertEqual(run("verify", self.dir, code=0).stderr, "")
        util.flip(util.data_file(path))
        done = run("verify", self.dir, code=1)
        self.assertEqual((done.stderr, "Lost: v" in done.stdout), ("", True))
        self.assertRegex(run("show", self.dir / "no", code=2).stderr, r"^tf-ckpt: There is no.*\n$")
        self.assertIn("usage:", run("frobnicate", code=2).stderr)

    def test_help_does_not_wait_for_tensorflow(self):
        done = util.python("-X", "importtime", "-m", "tf_ckpt_ext", "show", "--help")
        self.assertIn("--stats", done.stdout)
        self.assertNotIn("tensorflow", done.stderr)

    @unittest.skipUnless(os.name == "posix", "It needs a terminal.")
    @util.slow
    def test_progress_on_a_terminal(self):
        self.save("m", **{f"v{n}": 1.0 for n in range(3)})
        source = """
            import os, time
            from tf_ckpt_ext import __main__ as cli
            controller, terminal = os.openpty()
            os.dup2(terminal, 2)
            slow = tf.raw_ops.RestoreV2
            tf.raw_ops.RestoreV2 = lambda **arguments: time.sleep(0.3) or slow(**arguments)
            cli.main(["verify", sys.argv[1]])
            os.write(terminal, b"<end>")
            shown = b""
            while b"<end>" not in shown:  # One read may give only the first write.
                shown += os.read(controller, 1000)
            print(shown)
        """
        self.assertIn("100%", util.script(source, self.dir).stdout)


class SnapshotTest(util.TestCase):
    def test_ls_and_diff_say_that_it_is_one(self):
        tce.save_dataset(tf.data.Dataset.range(3), self.dir)
        for output in (util.command("ls", self.dir), util.command("diff", self.dir, self.dir)):
            self.assertEqual(output.code, 2)
            self.assertIn("is a dataset snapshot", output.err)

    def test_our_own_fault_is_not_reported_as_misuse(self):
        with mock.patch("tf_ckpt_ext._src.cli.runs.checkpoints", side_effect=KeyError):
            self.assertRaises(KeyError, util.command, "ls", self.dir)


if __name__ == "__main__":
    tf.test.main()
