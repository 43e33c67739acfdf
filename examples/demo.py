"""Kills the trainer with SIGKILL, resumes it, and compares it with a run that was left alone.

python examples/demo.py [--text FILE]
"""

import os
import pathlib
import subprocess
import sys
import tempfile

TRAINER = pathlib.Path(__file__).with_name("char_lstm.py")
KILL_AFTER_SAVES = 7


def train(directory, kill_after=None):
    command = [sys.executable, TRAINER, directory, *sys.argv[1:]]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as trainer,
    ):
        for saves, line in enumerate(trainer.stdout, start=1):
            print("   ", line, end="", flush=True)
            if saves == kill_after:
                trainer.kill()
                print("    SIGKILL")
                return
        if trainer.wait():
            log.seek(0)
            sys.exit(log.read())
    if kill_after:
        sys.exit("The run ended before it could be killed. Give it more text or more --epochs.")


def final_values(directory):
    import tensorflow as tf

    reader = tf.train.load_checkpoint(directory)
    keys = [key for key in reader.get_variable_to_shape_map() if key.startswith(("model", "opt"))]
    return {key: reader.get_tensor(key).tobytes() for key in keys}


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
with tempfile.TemporaryDirectory() as folder:
    print("1. A run that is left alone", flush=True)
    train(f"{folder}/whole")
    print("2. The same run, killed", flush=True)
    train(f"{folder}/killed", KILL_AFTER_SAVES)
    print("3. Started again, in a new process", flush=True)
    train(f"{folder}/killed")
    whole, resumed = final_values(f"{folder}/whole"), final_values(f"{folder}/killed")
if not whole or whole != resumed:
    sys.exit("The two runs DIFFER.")
print(f"All {len(whole)} tensors of the model and the optimizer are identical, bit for bit.")
