# TensorFlow comes from the python3 on PATH, and the rules are Bazel's own (see .bazelrc).
workspace(name = "tf_ckpt_ext")
