"""Rehearses char_lstm.py: resumes it from what a kill would leave, and compares the two runs.

python examples/demo.py [--text FILE]
"""

import pathlib
import sys

from tf_ckpt_ext.__main__ import main

trainer = pathlib.Path(__file__).with_name("char_lstm.py")
sys.exit(main(["rehearse", "--", sys.executable, str(trainer), "{dir}", *sys.argv[1:]]))
