"""Runs programs in forks of a process that has imported TensorFlow, and has run no op.

The import is most of a short program's time. A fork has its own threads, devices and exit
handlers, but its parent's hash seed: to compare two processes, take two parents.
"""

import atexit
import json
import os
import subprocess
import sys
import tempfile

# The module of a fork's program is the parent's `__main__`, so that it can pickle and be forked.
_SERVE = """
import gc, json, os, runpy, signal, sys
gc.disable()
import numpy as np, tensorflow as tf, tf_ckpt_ext as tce
tce.fit, gc.freeze(), gc.enable()
for line in sys.stdin:
    if os.fork() == 0:
        break
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
else:
    os._exit(0)
folder, option, program, *sys.argv[1:] = json.loads(line)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(os.open(folder + "/out", os.O_WRONLY), 1)
os.dup2(os.open(folder + "/err", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
np.random.seed(), signal.alarm(900)
exec(program) if option == "-c" else runpy.run_module(program, None, "__main__", True)
"""


class Parent:
    def __init__(self, before, environment):
        self._process = subprocess.Popen(
            [*before, sys.executable, "-c", _SERVE],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        atexit.register(self._process.kill)

    def run(self, arguments):
        """As `python -c ...` or `python -m ...`. It also waits for what the program has started."""
        with tempfile.TemporaryDirectory() as folder:
            os.mkfifo(f"{folder}/out")
            print(json.dumps([folder, *arguments]), file=self._process.stdin, flush=True)
            with open(f"{folder}/out") as out:
                printed = out.read()
            code = int(self._process.stdout.readline())
            with open(f"{folder}/err", errors="replace") as err:
                return subprocess.CompletedProcess(arguments, code, printed, err.read())
