py_library(
    name = "support",
    srcs = glob(["**/*.py"]),
    data = glob([
        "data/from_0_3/**",
        "fake_device.cc",
        "golden/**",
    ]) + ["//:manual"],
    deps = ["//:library"],
)

[
    py_test(
        name = file.removesuffix(".py"),
        size = "medium",
        timeout = "long",
        srcs = [file],
        env = {"TF_USE_LEGACY_KERAS": "1"} if file.startswith("legacy") else {},
        legacy_create_init = False,
        deps = [":support"],
    )
    for file in glob(["**/*_test.py"])
]
