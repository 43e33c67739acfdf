"""Runs the device tests on the device of fake_device.cc: python -m tests.fake_device FOLDER"""

import ctypes
import pathlib
import subprocess
import sys
import unittest

import tensorflow as tf
from tensorflow.python.framework import load_library


def plug_in(folder):
    """Before any op has run."""
    source = pathlib.Path(__file__).with_suffix(".cc")
    library = f"{folder}/fake_device.so"
    headers = f"-I{tf.sysconfig.get_include()}"
    flags = ["-std=c++17", "-shared", "-fPIC", headers]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    for path in pathlib.Path(tf.sysconfig.get_lib()).glob("libtensorflow_*.so.2"):
        ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # The plugin takes its symbols from these.
    load_library.load_pluggable_device_library(library)


if __name__ == "__main__":
    plug_in(sys.argv[1])
    tests = sys.argv[2:] or ["DeviceTest", "MemoryTest"]
    unittest.main("tests.devices_test", argv=["fake_device", *tests])
