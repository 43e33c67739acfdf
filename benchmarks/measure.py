"""Takes one measurement, in a process of its own, and prints its samples as JSON.

python -m benchmarks.measure NAME DIR [ARGUMENT ...]
"""

import json
import os
import pathlib
import shutil
import sys

from benchmarks import long_runs, measures, pipelines, small_steps

name, directory, *arguments = sys.argv[1:]
modules = measures, long_runs, pipelines, small_steps
function = next(vars(module)[name] for module in modules if name in vars(module))
print(json.dumps(function(pathlib.Path(directory), *arguments)), flush=True)
if name != "first":
    shutil.rmtree(directory, ignore_errors=True)
os._exit(0)  # Some peers' threads would hold up the exit.
