#!/usr/bin/env bash
# Runs the storage tests and the README's example on Windows TensorFlow, under Wine.
# It needs wine64, micromamba and pip, and keeps what it installs in the folder that it is given.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p "$1"
folder=$(realpath "$1")

[ -d "$folder/python" ] ||
  micromamba create --quiet --yes --prefix "$folder/python" --platform win-64 -c conda-forge python=3.11
[ -d "$folder/site" ] ||
  python3 -m pip install --quiet --target "$folder/site" --platform win_amd64 --python-version 3.11 \
    --only-binary=:all: "tensorflow==2.22.*" pytest colorama

export WINEPREFIX="$folder/wine" WINEDEBUG=-all PYTHONPATH="Z:$folder/site" TF_CPP_MIN_LOG_LEVEL=3
export WINEPATH="Z:$folder/python;Z:$folder/python/Library/bin"
runtime=ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1,concrt140
export WINEDLLOVERRIDES="mscoree,mshtml=;winedbg.exe=d;$runtime=n,b"

# Wine needs no network, and Python under it needs pipes for its standard streams.
true | unshare -rn sh -ec '
  wine wineboot -i
  wine winecfg -v win10
  wine "$0" -m pytest -q --tb=short -p no:cacheprovider \
    tests/storage tests/manual_test.py::ManualTest::test_the_readme_resumes
' "$folder/python/python.exe" 2>&1 | cat
