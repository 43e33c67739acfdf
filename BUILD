package(default_visibility = ["//visibility:public"])

py_library(
    name = "library",
    srcs = glob(["tf_ckpt_ext/**/*.py"]),
    data = ["tf_ckpt_ext/py.typed"],
    imports = ["."],
)

# The tests run the examples, and the code in the docs.
filegroup(
    name = "manual",
    srcs = ["README.md"] + glob([
        "docs/*.md",
        "examples/*.py",
    ]),
)
