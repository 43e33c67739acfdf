"""What users rely on from release to release: names, signatures and stored files."""

import ast
import importlib
import inspect
import itertools
import json
import re
import shutil
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tests import goldens, util
from tests.pipelines import epochs, plain
from tf_ckpt_ext._src import compat
from tf_ckpt_ext._src.storage import records

RESTORE = "save_path, options=None, *, strict=False, on_pipeline_change='error', "
RESTORE += "memory_limit=None"
SIGNATURES = {
    "Checkpoint": "root=None, **objects",
    "Checkpoint.read": RESTORE,
    "Checkpoint.restore": RESTORE,
    "Checkpoint.save": "file_prefix, options=None",
    "Checkpoint.sync": "",
    "Checkpoint.write": "file_prefix, options=None",
    "CheckpointManager": "checkpoint, directory, max_to_keep, keep_checkpoint_every_n_hours=None, "
    "checkpoint_name='ckpt', step_counter=None, checkpoint_interval=None, init_fn=None, "
    "last_checkpoint_step=None, *, async_save=False, best_metric=None, best_mode='auto', "
    "keep_best=1, strict=True, save_every_seconds=None, keep_every_n_steps=None, "
    "require_finite=False, incremental=False, check_resume=False, keep_unevaluated=0",
    "CheckpointManager.rollback": "save_path",
    "CheckpointManager.restore_or_initialize": "*, strict=None, on_pipeline_change='error', "
    "memory_limit=None",
    "CheckpointManager.save": "checkpoint_number=None, check_interval=True, options=None, *, "
    "metrics=None",
    "CheckpointManager.save_on_preemption": "*, signals=(<Signals.SIGTERM: 15>,), time_limit=None",
    "CheckpointManager.should_save": "",
    "CheckpointManager.sync": "",
    "GlobalRandomState": "",
    "IteratorSaveable": "iterator, name=None, external_state_policy=None, *, embed_dataset=False",
    "NotCheckpointable": "",
    "ResumableDataset": "dataset, *, mode='auto'",
    "SaveSpec": "tensor, slice_spec, name, dtype=None, device=None",
    "SaveableObject": "op, specs, name",
    "Saver": "var_list=None, reshape=False, sharded=False, max_to_keep=5, "
    "keep_checkpoint_every_n_hours=10000.0, name=None, restore_sequentially=False, "
    "saver_def=None, builder=None, defer_build=False, allow_empty=False, write_version=2, "
    "pad_step_number=False, save_relative_paths=True, filename=None, *, adopt_existing=False",
    "Saver.restore": "sess, save_path, *, on_pipeline_change='error', memory_limit=None",
    "Saver.save": "sess, save_path, global_step=None, latest_filename=None, "
    "meta_graph_suffix='meta', write_meta_graph=True, write_state=True, "
    "strip_default_attrs=False, save_debug_info=False",
    "SaverBuilder": "write_version=2",
    "State": "**fields",
    "best_checkpoint": "directory, metric=None, mode=None",
    "report_metrics": "path, metrics",
    "unevaluated": "directory, *, timeout=None",
    "deserialize_iterator": "iterator, state, *, embed_dataset=False",
    "fit": "model, x=None, y=None, batch_size=None, epochs=1, verbose='auto', callbacks=None, "
    "validation_split=0.0, validation_data=None, shuffle=True, class_weight=None, "
    "sample_weight=None, initial_epoch=0, steps_per_epoch=None, validation_steps=None, "
    "validation_batch_size=None, validation_freq=1, *, directory, save_freq='epoch', state=None, "
    "manager_options=None, on_pipeline_change='error', time_limit=None, **fit_arguments",
    "import_meta_graph": "meta_graph_or_file, clear_devices=False, import_scope=None, **kwargs",
    "latest_checkpoint": "checkpoint_dir, latest_filename=None",
    "load_dataset": "path, element_spec=None, compression=None, reader_func=None, wait=False, *, "
    "timeout=None",
    "rnn.DeviceWrapper": "cell, device, **kwargs",
    "rnn.DropoutWrapper": "cell, input_keep_prob=1.0, output_keep_prob=1.0, state_keep_prob=1.0, "
    "variational_recurrent=False, input_size=None, dtype=None, seed=None, "
    "dropout_state_filter_visitor=None, **kwargs",
    "rnn.MultiRNNCell": "cells, state_is_tuple=True, **kwargs",
    "rnn.ResidualWrapper": "cell, residual_fn=None, **kwargs",
    "reproducible": "dataset",
    "function": "func=None, *args, **kwargs",
    "save_dataset": "dataset, path, compression=None, shard_func=None, checkpoint_args=None",
    "serialize_iterator": "iterator, *, embed_dataset=False",
    "verify": "path",
    "warm_start": "target, path, *, source=None, rename=None, skip=(), cast=False, resize=False, "
    "optimizer=None, dry_run=False",
}
ERRORS = (
    "Checkpoint CheckpointNotFound CorruptCheckpoint Mismatch NonFinite PipelineChanged Snapshot"
)
SOURCE = util.ROOT / "tf_ckpt_ext" / "_src"
OUTSIDE_COMPAT = [path for path in SOURCE.rglob("*.py") if path.parent.name != "compat"]
# From the bottom up. Nothing imports from its own line or a later one.
LAYERS = [
    "compat errors",
    "runtime",
    "storage",
    "random",
    "values",
    "saveables",
    "objects",
    "data rnn",
    "collect retention snapshots",
    "stock_ops",
    "restore",
    "save",
    "checkpoint function saver verification",
    "manager",
    "fit",
    "warm_start",
    "cli",
    "api __init__",
]
RELEASES = sorted((util.ROOT / "tests" / "golden").iterdir())
CLIENTS = ("fit", "warm_start", "cli")
PYTHONS_OWN = {"_replace", "_asdict", "_fields", "_exit"}
# Members of our public classes that the core uses, and that users must not see.
SHARED_IN_THE_CORE = {
    "_bound_to_worker",
    *("_change", "_children_over", "_graph_ops", "_on_restore", "_prepare", "_reader"),
    *("_loop", "_record_key", "_records", "_restart", "_tf_types", "_watch", "_with_tf_types"),
}
# Names that we give to keys, edges and attributes, and the end of the names of some op attributes.
OUR_STRINGS = re.compile(
    r"_tf_ckpt_\w+|_unnamed_\w+|_appended|_array_|_py_state|_seeds?|_each_iteration"
)


def foreign_private_names(source, is_client):
    """A private member may be used through `self`, if its package defines it or compat lists it."""
    nodes = list(ast.walk(ast.parse(source)))
    listed = [*compat.INHERITED_METHODS.values(), *compat.INHERITED_ATTRIBUTES.values()]
    anywhere = PYTHONS_OWN | (set() if is_client else SHARED_IN_THE_CORE)
    classes = [node.name for node in nodes if isinstance(node, ast.ClassDef)]
    own, found = set(itertools.chain(*listed)), set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            own.add(ast.unparse(node).removeprefix("self."))
    for node in nodes:
        if isinstance(node, ast.Attribute):
            is_self = ast.unparse(node.value) in ("self", "cls", "super()", *classes)
            found |= set() if is_self and node.attr in own else {node.attr}
        elif isinstance(node, ast.keyword):
            found.add(node.arg or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.update(re.findall(r"(?:^|\|)(_\w+)", node.value))
    private = {name for name in found if re.match("_[a-z]", name)}
    return {name for name in private - anywhere if not OUR_STRINGS.fullmatch(name)}


class ApiTest(util.TestCase):
    def test_public_names(self):
        expected = {name.split(".")[0] for name in SIGNATURES} | {"errors"}
        self.assertCountEqual(tce.__all__, expected)
        self.assertCountEqual([name for name in dir(tce) if not name.startswith("_")], expected)
        self.assertCountEqual(tce.errors.__all__, [f"{name}Error" for name in ERRORS.split()])
        self.assertCountEqual(tce.rnn.__all__, [n[4:] for n in SIGNATURES if n.startswith("rnn.")])
        self.assertIs(tce.SaverBuilder.SaveSpec, tce.SaveSpec)
        self.assertIs(tce.SaverBuilder.SaveableObject, tce.SaveableObject)

    def test_signatures(self):
        for name, expected in SIGNATURES.items():
            obj = tce
            for part in name.split("."):
                obj = getattr(obj, part)
            takes_nothing = inspect.isclass(obj) and obj.__init__ is object.__init__
            signature = inspect.signature(obj.__init__ if inspect.isclass(obj) else obj)
            parameters = [
                p.replace(annotation=p.empty)
                for p in signature.parameters.values()
                if p.name != "self"
            ]
            self.assertEqual(
                "" if takes_nothing else str(inspect.Signature(parameters))[1:-1], expected, name
            )

    def test_classes_add_only_the_listed_names_to_stocks(self):
        for ours, stock, added in [
            (tce.Saver, tf.compat.v1.train.Saver, []),
            (tce.Checkpoint, tf.train.Checkpoint, []),
            (
                tce.CheckpointManager,
                tf.train.CheckpointManager,
                ["best_checkpoint", "rollback", "save_on_preemption", "should_save"],
            ),
            (tce.SaverBuilder, compat.BaseSaverBuilder, []),
            (tce.IteratorSaveable, compat.SaveableObject, []),
            (tce.ResumableDataset, object, ["cardinality", "element_spec", "epoch", "position"]),
        ]:
            self.assertTrue(issubclass(ours, stock))
            self.assertCountEqual(
                [n for n in set(dir(ours)) - set(dir(stock)) if n[0] != "_"], added
            )

    def test_only_compat_imports_private_modules(self):
        private = re.compile(r"(tensorflow\.(python|core)|keras\.src)\b")
        self.assertEmpty([path for path in OUTSIDE_COMPAT if private.search(path.read_text())])

    def test_only_compat_touches_private_names(self):
        found = set()
        for folder in {path.parent for path in OUTSIDE_COMPAT}:
            source = "\n".join(path.read_text() for path in folder.glob("*.py"))
            found |= foreign_private_names(
                source, bool(set(folder.relative_to(SOURCE).parts) & set(CLIENTS))
            )
        self.assertEmpty(found)

    def test_that_check_can_fail(self):
        own = "class A:\n def f(self): self._layers = self._var_list\n"
        self.assertEmpty(foreign_private_names(own, is_client=False))
        for use in [
            "layer._layers",
            "self._cells",
            "vars(x)['_layers']",
            "f(_layers=1)",
            "'a|_layers'",
        ]:
            self.assertLen(foreign_private_names(own + use, is_client=False), 1, use)
        self.assertLen(foreign_private_names("saveable._prepare()", is_client=True), 1)

    def test_the_marks_exist(self):
        legacy = importlib.import_module("tf_keras")
        optimizer = legacy.optimizers.Adam()
        optimizer.build([tf.Variable(1.0)])
        cells = importlib.import_module("tf_keras.src.layers.rnn.legacy_cells")
        optimizer._trackable_children()
        (model := tf.keras.Sequential()).compile()
        holders = [
            optimizer,
            model,
            tf.compat.v1.train.AdamOptimizer,
            iter(tf.data.Dataset.range(1)),
            tf.keras.metrics.AUC(),
            optimizer,
            tf.keras.layers.Layer.build,
            legacy.Model(),
        ]
        for holder, name in zip([*holders, cells.GRUCell(1)], compat.MARKS, strict=True):
            self.assertIsNotNone(compat.marked(holder, name), name)

    def test_the_inherited_attributes_exist(self):
        checkpoint = tf.train.Checkpoint()
        for obj in [
            tf.compat.v1.train.Saver([tf.Variable(1)]),
            tf.train.CheckpointManager(checkpoint, str(self.dir), 1, None, "m", tf.Variable(0), 1),
            checkpoint._saver,
        ]:
            self.assertContainsSubset(compat.INHERITED_ATTRIBUTES[type(obj)], vars(obj))

    def test_a_private_attribute_that_is_gone_is_an_error(self):
        with self.assertRaisesRegex(ImportError, "needs Module._gone"):
            compat.attributes.reader("_gone")(tf.Module())

    def test_imports_point_down(self):
        ranks = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
        for path in OUTSIDE_COMPAT:
            own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("tf_ckpt_ext._src"):
                    for used in (f"{node.module}.{a.name}".split(".")[2] for a in node.names):
                        self.assertTrue(used == own or ranks[used] < ranks[own], (path, used))

    def test_only_legacy_modules_name_a_release(self):
        release = re.compile(r"releases? (up to )?\d\.\d|earlier release", re.IGNORECASE)
        naming = {path.name for path in OUTSIDE_COMPAT if release.search(path.read_text())}
        self.assertEqual(naming, {"legacy.py"})

    def test_importing_is_enough_to_load_our_cells(self):
        layer = tf.keras.layers.RNN(tce.rnn.ResidualWrapper(tf.keras.layers.GRUCell(2)))
        tf.keras.Sequential([tf.keras.Input([1, 2]), layer]).save(self.dir / "m.keras")
        script = self.dir / "tf-ckpt"  # Neither a script's name nor its arguments may matter.
        script.write_text(
            "import sys; sys.argv += ['-m'] * 99\n"
            "import tf_ckpt_ext; assert 'tensorflow' not in sys.modules\n"
            "import keras; print(keras.models.load_model(sys.argv[1]).layers[0].cell)"
        )
        self.assertIn("ResidualWrapper", util.python(script, self.dir / "m.keras").stdout)
        util.python("-c", "import tf_ckpt_ext.errors, tf_ckpt_ext; tf_ckpt_ext.fit")

    def test_a_cell_in_a_keras_file_does_not_depend_on_its_module(self):
        config = tf.keras.layers.serialize(tce.rnn.ResidualWrapper(tf.keras.layers.GRUCell(2)))
        config["module"] = "tf_ckpt_ext._src.cells.wrappers"  # As release 0.3 wrote it.
        self.assertIsInstance(tf.keras.layers.deserialize(config), tce.rnn.ResidualWrapper)

    def test_an_old_keras_is_refused(self):
        with mock.patch("keras.__version__", "3.5.0"):
            self.assertRaisesRegex(
                ImportError, "Keras 3.12 or later", compat.symbols._require_keras
            )

    def test_a_missing_internal_is_explained(self):
        with self.assertRaisesRegex(ImportError, "needs tensorflow.python.gone.Name.*2.18 to 2.22"):
            compat.symbols._python("gone.Name")

    def test_each_kind_of_record_has_its_own_version(self):
        old, raised = records.Kind({"a": int}), records.Kind({"a": int}, version=2)
        self.assertEqual(raised.decode(old.encode(a=1), "It"), {"a": 1})
        with self.assertRaisesRegex(tce.errors.CheckpointError, "version 2.*Upgrade"):
            old.decode(raised.encode(a=1), "It")


@util.parameterized.named_parameters((path.name, path) for path in RELEASES)
class GoldenTest(util.TestCase):
    def test_variables(self, folder):
        variable = tf.Variable([0.0, 0.0])
        tce.Saver({"v": variable}).restore(None, folder / "saver")
        self.assertAllEqual(variable, [1, 2])
        for make in (goldens.model, goldens.cells):
            checkpoint, variables = make()
            checkpoint.restore(folder / make.__name__, strict=True).assert_consumed()
            for number, variable in enumerate(variables, start=1):
                self.assertAllEqual(variable.numpy(), np.full(variable.shape, number))

    def test_data(self, folder):
        expected = epochs(goldens.pipeline(), 3)
        described, by_string, embedded = (iter(goldens.pipeline(stop)) for stop in (8, 8, 3))
        with self.assertRaisesRegex(tce.errors.PipelineChangedError, "stop was 8, is 3"):
            tce.Checkpoint(it=embedded).restore(folder / "iterator")
        tce.Checkpoint(it=described).restore(folder / "iterator")
        tce.deserialize_iterator(by_string, (folder / "iterator.string").read_bytes())
        tce.Saver([tce.IteratorSaveable(embedded, embed_dataset=True)]).restore(
            None, folder / "embedded"
        )
        for iterator in (described, by_string, embedded):
            self.assertEqual(list(map(plain, iterator)), expected[0][1:])
        for mode in ("state", "replay"):
            data = tce.ResumableDataset(goldens.pipeline(), mode=mode)
            tce.Checkpoint(data=data).restore(folder / mode, strict=True)
            self.assertEqual(epochs(data, 2), [expected[1][1:], expected[2]])
        self.assertEqual(list(map(int, tce.load_dataset(folder / "snapshot"))), list(range(6)))

    def test_metrics_and_random_state(self, folder):
        checkpoint = tce.Checkpoint(random=tce.GlobalRandomState())
        manager = tce.CheckpointManager(checkpoint, folder / "metrics", 1, best_metric="loss")
        self.assertEndsWith(manager.restore_or_initialize(), "ckpt-2")
        self.assertEndsWith(manager.best_checkpoint, "ckpt-1")
        self.assertEqual(np.random.rand(), np.random.RandomState(1).rand())

    def test_stock_alone_reads_them(self, folder):
        goldens.write(self.dir)  # And what this release writes.
        source = """
import pathlib, sys, tensorflow as tf
import importlib
layers = tf.keras.layers
for folder in map(pathlib.Path, sys.argv[1:]):
    latest = lambda name: tf.train.latest_checkpoint(str(folder / name))
    for index in folder.glob("*/*.index"):
        prefix = str(index.with_suffix(""))
        dtypes = tf.train.load_checkpoint(prefix).get_variable_to_dtype_map()
        tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=list(dtypes),
                             shape_and_slices=[""] * len(dtypes), dtypes=list(dtypes.values()))
    variable = tf.Variable([0.0, 0.0])
    tf.compat.v1.train.Saver({"v": variable}).restore(None, latest("saver"))
    model = tf.keras.Sequential([layers.Input([1, 2]), layers.Dense(2)])
    tf.train.Checkpoint(model=model).restore(latest("model")).expect_partial()
    dataset = tf.data.Dataset.range(8).shuffle(4, seed=1).map(lambda x: x * 2).batch(2)
    iterator = iter(dataset)
    tf.train.Checkpoint(it=iterator).restore(latest("iterator")).assert_consumed()
    rows = tf.data.Dataset.load(str(folder / "snapshot"), compression="GZIP")
    print(variable.numpy(), model.weights[1].numpy(), len(list(iterator)), len(list(rows)))
assert "tf_ckpt_ext" not in sys.modules
"""
        self.assertEqual(
            util.python("-c", source, folder, self.dir).stdout, "[1. 2.] [2. 2.] 3 6\n" * 2
        )


@util.parameterized.named_parameters((path.name, path) for path in RELEASES[1:])
class GoldenSinceTheSecondReleaseTest(util.TestCase):
    def test_state_and_vocabulary(self, folder):
        state = tce.State(step=0, rng=np.random.default_rng(0), seen=None)
        lookup = tf.keras.layers.StringLookup()
        tce.Checkpoint(state=state, lookup=lookup).restore(folder / "plain", strict=True)
        self.assertEqual((state.step, state.rng.random()), (7, np.random.default_rng(1).random()))
        self.assertEqual((state.seen["ids"].tolist(), state.seen["pair"]), ([0, 1, 2], (b"a", {1})))
        self.assertEqual(lookup.get_vocabulary()[1:], ["b", "a"])

    def test_identity(self, folder):
        checkpoint, _ = goldens.model()
        checkpoint.optimizer = tf.keras.optimizers.Adadelta()
        with self.assertRaisesRegex(tce.errors.MismatchError, "Adam.*Adadelta"):
            checkpoint.restore(folder / "model", strict=True)

    def test_a_function_of_the_epoch(self, folder):
        data = tce.ResumableDataset(goldens.epoch_from)
        tce.Checkpoint(data=data).restore(folder / "function", strict=True)
        self.assertEqual((data.epoch, list(map(int, data))), (1, [11, 12]))

    def test_history(self, folder):
        manager = goldens.history(shutil.copytree(folder / "history", self.dir / "history"))
        self.assertEndsWith(manager.restore_or_initialize(), "ckpt-4")
        self.assertEqual(int(manager.checkpoint.step), 4)
        manager.save(6), manager.save(7), manager.save(8)
        self.assertContainsSubset(
            ["ckpt-3.index", "ckpt-5.rolled-back.index"], self.names(manager.directory)
        )

    def test_fit(self, folder):
        model, history = goldens.fit(shutil.copytree(folder / "fit", self.dir / "fit"), 1.0)
        expected, whole = goldens.fit(self.dir / "whole", 0.0)
        self.assertAllClose(history.history, whole.history)
        self.assertAllClose(model.get_weights(), expected.get_weights())


@util.parameterized.named_parameters((path.name, path) for path in RELEASES[2:])
class GoldenSinceTheThirdReleaseTest(util.TestCase):
    def test_columns(self, folder):
        tce.Checkpoint(state=(state := tce.State())).restore(folder / "columns", strict=True)
        self.assertEqual([state.rows[9][1:], state.rows.maxlen], [(9, {"done": True}), 99])
        self.assertTrue(state.last is state.rows[-1][0] and state.last[0] == 63)

    def test_wiring_and_adapters(self, folder):
        model, _ = goldens.towers(dropout=True)
        tce.warm_start(model, folder / "wiring")
        self.assertAllEqual(model(tf.ones([1, 2])), [[9, 9, 3, 3]])

    def test_replicas(self, folder):
        (checkpoint := goldens.replicated()).restore(folder / "replicas", strict=True)
        self.assertEqual([int(copy) for copy in checkpoint.v.values], [0, 7])
        strategy = tf.distribute.MirroredStrategy([f"/cpu:{n}" for n in range(3)])
        batches = strategy.experimental_distribute_dataset(tf.data.Dataset.range(12).batch(6))
        data = tce.ResumableDataset(batches)
        tce.Checkpoint(data=data).restore(folder / "replicas").expect_partial()
        self.assertAllEqual(next(iter(data)).values[0], [6, 7])

    def test_reports(self, folder):
        self.assertEndsWith(tce.best_checkpoint(folder / "reports"), "ckpt-1")
        self.assertEqual([p[-1] for p in tce.unevaluated(folder / "reports", timeout=0)], ["2"])

    def test_the_final_model(self, folder):
        model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
        tce.warm_start(model, folder / "final")
        self.assertAllEqual(model.weights[0], [[0.5]])


@util.parameterized.named_parameters((path.name, path) for path in RELEASES[3:])
class GoldenSinceTheFourthReleaseTest(util.TestCase):
    def test_an_unseeded_loop_draws_what_it_would_have(self, folder):
        manager, draw = goldens.unseeded_loop(folder / "unseeded")
        self.assertEndsWith(manager.restore_or_initialize(), "ckpt-1")
        expected = json.loads((folder / "unseeded.json").read_text())
        self.assertEqual([draw() for _ in expected], expected)

    def test_an_edited_rate(self, folder):
        manager, _ = goldens.unseeded_loop(folder / "unseeded", rate=0.25)
        manager.restore_or_initialize()
        self.assertEqual(float(manager.checkpoint.optimizer.learning_rate), 0.25)

    def test_what_is_spared(self, folder):
        manager = goldens.diverging(shutil.copytree(folder / "spared", self.dir / "spared"))
        with self.assertWarnsOnce("ckpt-3 holds NaN.*last finite one is .*ckpt-1"):
            manager.restore_or_initialize()
        manager.save()
        self.assertIn("ckpt-1.index", self.names(manager.directory))

    def test_a_savers_whole_objects(self, folder):
        with self.assertRaisesRegex(tce.errors.MismatchError, "Adam.*SGD"):
            tce.Saver({"optimizer": tf.keras.optimizers.SGD()}).restore(None, folder / "wholes")

    def test_a_callbacks_attributes(self, folder):
        directory = shutil.copytree(folder / "attributes", self.dir / "attributes")
        goldens.fit(directory, 1.0, [counting := goldens.Counting()])
        self.assertEqual(counting.steps, 9)


if __name__ == "__main__":
    tf.test.main()
