"""What Bazel's built-in Java package loads from bazel_skylib."""

def bzl_library(name, srcs = [], **_):
    native.filegroup(name = name, srcs = srcs)
