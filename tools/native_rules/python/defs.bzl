"""Bazel's own Python rules, under the names that rules_python gives them."""

load("@bazel_tools//tools/python:toolchain.bzl", _py_runtime_pair = "py_runtime_pair")

py_binary = native.py_binary
py_runtime_pair = _py_runtime_pair
py_test = native.py_test
