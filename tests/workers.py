"""Workers whose state differs, or that must stop together. In a network namespace, the tests run

    python -m tests.workers DIR GROUP

Each worker is a fork of this process, which runs no op itself, so TensorFlow is imported once.
"""

import contextlib
import datetime
import itertools
import json
import logging
import multiprocessing.connection
import os
import pathlib
import random
import signal
import sys
import time
import traceback

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tf_ckpt_ext._src.save import exchange
from tf_ckpt_ext._src.saveables import shares

Dataset, keras = tf.data.Dataset, tf.keras
_ports = itertools.count(20000)
said = []  # This process's warnings.


def on_workers(count, job, is_killed=False):
    """The results of job(strategy, rank). An exit gives its status. 0 is a lone process."""
    cluster = {"worker": [f"localhost:{next(_ports)}" for _ in range(count)]}

    def work(rank, pipe):
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: said.append(record.getMessage())
        logging.getLogger("absl").addHandler(handler)
        np.random.seed(), signal.signal(signal.SIGINT, signal.default_int_handler)
        task = {"type": "worker", "index": rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        try:
            pipe.send(job(count and tf.distribute.MultiWorkerMirroredStrategy(), rank))
        except (SystemExit, KeyboardInterrupt) as stop:
            pipe.send(getattr(stop, "code", "interrupted"))
        except Exception:
            pipe.send(AssertionError(traceback.format_exc()))
        time.sleep(600)  # The others may still need it.

    forking = multiprocessing.get_context("fork")
    pipes = [forking.Pipe(duplex=False) for _ in range(count or 1)]
    processes = [forking.Process(target=work, args=(n, p[1])) for n, p in enumerate(pipes)]
    try:
        for process in processes:
            process.start()
        if is_killed:
            return multiprocessing.connection.wait([process.sentinel for process in processes], 120)
        results = []
        for pipe, _ in pipes:
            results.append(pipe.recv() if pipe.poll(120) else AssertionError(f"A hang: {results}"))
            if isinstance(results[-1], AssertionError):
                raise results[-1]
        return results
    finally:
        for process in processes:
            process.kill(), process.join()


def refusal(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError(f"No {kind.__name__}.")


def local(strategy, batch):
    return strategy.experimental_local_results(batch)[0].numpy().tolist()


def manager_of(folder, options=None, **objects):
    return tce.CheckpointManager(tce.Checkpoint(**objects), folder, 2, **(options or {}))


def training(folder, stop=()):
    """A job in which each worker has its own noise, shard, statistics and augmentation."""

    def job(strategy, rank):
        keras.utils.set_random_seed(rank)
        with strategy.scope():
            weight = tf.Variable([0.0], aggregation=tf.VariableAggregation.MEAN)
            norm = keras.layers.BatchNormalization()
            norm.build([None, 1])
        noise = keras.layers.GaussianNoise(1.0, seed=1 + rank)
        rows = Dataset.range(12, output_type=tf.float32).shuffle(12, seed=1).batch(4)
        batches = rows.map(lambda x: noise(x[:, None], training=True))
        objects = {
            "state": (
                state := tce.State(rng=np.random.default_rng(rank), seen=[np.zeros(2)] * rank)
            ),
            "generator": (generator := tf.random.Generator.from_seed(rank)),
            "shard": (
                shard := tce.ResumableDataset(Dataset.range(99).shard(2, rank).shuffle(9, 1))
            ),
            "iterator": (iterator := iter(Dataset.range(99).shard(2, rank))),
            "data": (
                data := tce.ResumableDataset(strategy.experimental_distribute_dataset(batches))
            ),
            "step": (step := tf.Variable(0)),
        }
        options = {"step_counter": step, "checkpoint_interval": 3, "async_save": True}
        world = tce.GlobalRandomState()
        manager = manager_of(folder, options, weight=weight, norm=norm, world=world, **objects)
        manager.restore_or_initialize()
        first = int(step)

        @tf.function
        def train(batch, own):
            strategy.run(
                lambda x: weight.assign_add(norm(x + own, training=True)[0] + own), [batch]
            )

        with manager.save_on_preemption(signals=[signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]):
            while data.epoch < 5:
                for batch in data:
                    own = state.rng.random() + np.random.rand() + float(generator.normal([]))
                    train(batch, tf.constant(own + int(next(iter(shard))) + int(next(iterator))))
                    if (int(step.assign_add(1)), rank) == stop[:2]:
                        os.kill(os.getpid(), stop[2])
                    manager.save()
        manager.sync()
        return first, said, [v.numpy().tolist() for v in (weight, *norm.weights)], len(state.seen)

    return job


def a_random_worker_is_stopped(folder):
    whole, rng = on_workers(2, training(folder / "whole")), random.Random(0)
    assert whole[0][2][0] == whole[1][2][0] and whole[0][2] != whole[1][2], whole
    statuses = {signal.SIGUSR1: 138, signal.SIGINT: "interrupted", signal.SIGKILL: None}
    for number, status in statuses.items():
        stop, run = (rng.randint(8, 12), rng.randrange(2), number), folder / number.name
        stopped = on_workers(2, training(run, stop), is_killed=status is None)
        assert status is None or stopped == [status] * 2, stopped
        resumed = on_workers(2, training(run))
        ahead = {first - stop[0] for first, *_ in resumed}
        assert len(ahead) == 1 and ahead.pop() in (range(3) if status else range(-6, 1)), resumed
        assert [r[1:] for r in resumed] == [([], *r[2:]) for r in whole], (resumed, whole)


def every_outcome_is_the_same_on_all(folder):
    def job(strategy, rank):
        with strategy.scope():
            weight = tf.Variable(0.0)
        step, log = tf.Variable(0), []
        options = {"async_save": True, "require_finite": True, "best_metric": "loss"}
        options.update(step_counter=step, checkpoint_interval=10)
        manager = manager_of(folder, options, weight=weight, step=step)
        for number in range(1, 50):
            step.assign(number), weight.assign(np.nan if number == 11 else 0.0)
            time.sleep(0.01 * rank)
            metrics = {"loss": -number if rank else 1.0}
            try:
                log += (
                    [number] if manager.save(metrics={"x": 1} if number == 45 else metrics) else []
                )
            except (tce.errors.CheckpointError, ValueError) as error:
                log.append((number, "ValueError" if number == 45 else type(error).__name__))
                assert isinstance(error, ValueError) or number != 45
        return log

    first, second = on_workers(2, job)
    expected = [1, 11, (21, "NonFiniteError"), 22, 32, 42, (45, "ValueError")]
    assert first == second == expected, (first, second)

    def unsavable(strategy, rank):
        manager = manager_of(folder / "unsavable", state=tce.State(x=object() if rank else 0))
        return refusal(tce.errors.CheckpointError, manager.save)

    assert all("Worker 1 failed. Cannot save state" in text for text in on_workers(2, unsavable))


def a_failed_check_raises_on_all(folder):
    def job(strategy, rank):
        def manager(size=8, length=8):
            def share(context):
                return Dataset.range(size if rank else 8).batch(1)

            own = tce.ResumableDataset(Dataset.range(length if rank else 8))
            data = tce.ResumableDataset(strategy.distribute_datasets_from_function(share))
            return manager_of(folder / "run", data=data, own=own, v=tf.Variable(size + length))

        next(iter((saving := manager()).checkpoint.data)), saving.save()
        found = []
        for changed in (manager(size=9), manager(length=9)):
            found.append(refusal(tce.errors.PipelineChangedError, changed.restore_or_initialize))
            assert changed.checkpoint.v == 17
        (restarted := manager(size=9)).restore_or_initialize(on_pipeline_change="restart_epoch")
        return found, restarted.checkpoint.data.position

    for (distributed, own), position in on_workers(2, job):
        assert "on worker 1, range: stop was 8, is 9" in distributed and "Worker 1" in own
        assert position == 0

    def unshared(strategy, rank):
        os.chdir(folder / str(rank))
        return refusal(
            tce.errors.CheckpointError, manager_of("run", v=tf.Variable(0)).restore_or_initialize
        )

    for rank in range(2):
        on_workers(0, lambda *_, n=rank: manager_of(folder / f"{n}/run", v=tf.Variable(n)).save())
    assert all("another checkpoint on worker 1" in text for text in on_workers(2, unshared))


def unasked_state_is_each_workers_own(folder):
    def job(strategy, rank):
        noise = tce.function(lambda: tf.random.normal([]))
        manager = manager_of(folder, step=tf.Variable(0))
        manager.restore_or_initialize() or manager.save()
        return np.random.rand(), float(noise()), said

    first = on_workers(2, job)
    assert on_workers(2, job) == first
    for results in (first, on_workers(3, job)):
        numbers, noises, warnings = zip(*results, strict=True)
        assert len({*numbers, *noises}) == 2 * len(results) and not any(warnings), results


def own_state_on_another_number(folder):
    def make(rank, **options):
        objects = {"own": tce.State(rank=rank), "same": tce.State(x=np.ones(9))}
        return manager_of(folder, options, **objects, v=tf.Variable(rank + 1))

    def save(strategy, rank):
        tce.Saver({"v": tf.Variable(rank)}).save(None, folder / "saver/m")
        tce.Saver({"v": (v := tf.Variable(-1))}).restore(None, folder / "saver")
        make(rank).save()
        return int(v), said

    assert on_workers(2, save) == [(0, []), (1, [])]

    def alone(*_):
        keys = [key for key, _ in tf.train.list_variables(str(folder)) if "worker-" in key]
        (checkpoint := make(7).checkpoint).restore(folder)
        tf.train.Checkpoint(v=(v := tf.Variable(0))).restore(f"{folder}/ckpt-1").expect_partial()
        return [key.split("/")[2] for key in keys], checkpoint.own.rank, int(v), said

    assert on_workers(0, alone) == [(["_TF_CKPT_EXT", "own", "v"], 0, 1, [])]

    def on_three(strategy, rank):
        text = refusal(tce.errors.MismatchError, make(rank).restore_or_initialize)
        (manager := make(rank, strict=False)).restore_or_initialize()
        return (
            "saved on 2 workers" in text and "own, v" in text,
            manager.checkpoint.own.rank,
            len(said),
        )

    assert on_workers(3, on_three) == [(True, 0, 1)] * 3


def a_large_state_raises_on_all(folder):
    def job(strategy, rank):
        exchange.MOST_BYTES = 100_000  # Their global generators differ too.
        manager_of(folder / "same", big=tce.State(x=np.ones(99_999))).save()
        manager = manager_of(folder / "own", big=tce.State(x=np.full(99_999, rank)))
        return refusal(tce.errors.CheckpointError, manager.save), tce.latest_checkpoint(
            folder / "own"
        )

    for text, latest in on_workers(2, job):
        assert "Worker 1" in text and "most of all in big" in text and latest is None, text


def a_chief_that_saves_alone_is_told_why(folder):
    def job(strategy, rank):
        exchange._PATIENCE_SECONDS = 5.5
        manager = manager_of(folder, own=tce.State(rank=rank))
        manager.restore_or_initialize()
        time.sleep(8 * rank)
        return refusal(tce.errors.CheckpointError, manager.save), said

    (chiefs, warned), (late, _) = on_workers(2, job)
    assert all("`if is_chief: manager.save()`" in text for text in (chiefs, late, warned[0]))
    assert tce.latest_checkpoint(folder) is None


def a_sigterm_before_the_block_stops_all(folder):
    def job(strategy, rank):
        manager = manager_of(folder, step=(step := tf.Variable(0)))
        if rank:
            os.kill(os.getpid(), signal.SIGTERM)
        manager.restore_or_initialize()
        with contextlib.suppress(SystemExit), manager.save_on_preemption():
            while step < 100:
                step.assign_add(1), time.sleep(0.1), manager.save()
        with manager.save_on_preemption():  # The signal has had its answer.
            manager.save(), manager.save()
        return int(step)

    first, second = on_workers(2, job)
    assert first == second < 100, (first, second)


def golden_workers(folder):
    on_workers(2, lambda _, rank: manager_of(folder, own=tce.State(rank=rank + 5)).save())


def the_golden_checkpoints_open(folder):
    def job(strategy, rank):
        ranks = set()
        for path in pathlib.Path(__file__).parent.glob("golden/*/golden_workers"):
            tce.Checkpoint(own=(own := tce.State())).restore(path, strict=True)
            ranks.add(own.rank)
        return ranks

    assert on_workers(2, job) == [{5}, {6}]


def _reading(folder, names, count=2, **options):
    """A job that reads `count` global batches of each pipeline, and gives its own rows of them."""

    def shuffled():
        return Dataset.range(30).shuffle(30, seed=1)

    def share_of(rows, context):
        return rows.shard(context.num_input_pipelines, context.input_pipeline_id)

    functions = {
        "shuffle, shard": lambda context: share_of(shuffled(), context),
        "shard, shuffle": lambda context: share_of(Dataset.range(30), context).shuffle(30, seed=1),
    }

    def job(strategy, rank):
        found = []
        for name in names:
            if name == "DATA":
                distributed = strategy.experimental_distribute_dataset(shuffled().batch(6))
            else:
                distributed = strategy.distribute_datasets_from_function(
                    lambda c, name=name: functions[name](c).batch(c.get_per_replica_batch_size(6))
                )
            manager = manager_of(folder / name, data=(data := tce.ResumableDataset(distributed)))
            try:
                manager.restore_or_initialize(**options)
            except tce.errors.PipelineChangedError as error:
                return str(error)
            epochs = itertools.chain.from_iterable(itertools.repeat(data))
            found += [local(strategy, batch) for batch in itertools.islice(epochs, count)]
            manager.save()
        return found

    return job


def _global(shares_of_workers):
    return [sorted(itertools.chain(*parts)) for parts in zip(*shares_of_workers, strict=True)]


def the_same_global_batches_on_another_number(folder):
    names = ["DATA", "shuffle, shard"]
    whole = _global(on_workers(2, _reading(folder / "whole", names, 9)))
    parts = [_global(on_workers(n, _reading(folder / "run", names, 3))) for n in (2, 3, 1)]
    assert [batch for start in (0, 3) for part in parts for batch in part[start:][:3]] == whole
    on_workers(2, _reading(folder, ["shard, shuffle"], 7))
    for text in on_workers(3, _reading(folder, ["shard, shuffle"])):
        assert "workers was 2, is 3, and the global batches" in text and "restart_epoch" in text
    again = _reading(folder, ["shard, shuffle"], 5, on_pipeline_change="restart_epoch")
    assert sorted(itertools.chain(*_global(on_workers(3, again)))) == list(range(30))


def workers_share_the_seed_of_one_stream(folder):
    """With no seed anywhere. Workers that each read all the rows keep orders of their own."""
    paths = [str(folder.parent / f"rows-{n}.txt") for n in range(4)]
    for n, path in enumerate(paths):
        pathlib.Path(path).write_text("".join(f"{6 * n + row}\n" for row in range(6)))

    def noisy(rows):
        return rows.map(lambda n: tf.cast(n, tf.float32) + tf.random.uniform([], 0, 0.5), 2)

    def job(strategy, rank):
        rows = Dataset.range(24).shuffle(24)
        lines = Dataset.list_files(paths).flat_map(tf.data.TextLineDataset).shuffle(6)
        data = {
            "by_data": strategy.experimental_distribute_dataset(noisy(rows.repeat()).batch(4)),
            "by_file": strategy.experimental_distribute_dataset(
                noisy(lines.map(tf.strings.to_number).repeat()).batch(4)
            ),
            "by_hand": strategy.distribute_datasets_from_function(
                lambda _: noisy(rows.repeat().shard(2, rank)).batch(2)
            ),
            "all_rows": strategy.distribute_datasets_from_function(
                lambda _: rows.repeat().batch(2)
            ),
        }
        data = {name: tce.ResumableDataset(dataset) for name, dataset in data.items()}
        manager = manager_of(folder, **data)

        def read(count):
            return {
                name: [
                    x for batch in itertools.islice(stream, count) for x in local(strategy, batch)
                ]
                for name, stream in data.items()
            }

        first = None if manager.restore_or_initialize() else (read(6), read(9), manager.save())[0]
        return first, read(9), said

    whole, resumed = on_workers(2, job), on_workers(2, job)
    assert [run[1:] for run in whole] == [run[1:] for run in resumed], (whole, resumed)
    chief, other = (first for first, _, said in whole if not said)
    for name in ("by_data", "by_file", "by_hand"):
        assert sorted(map(int, chief[name] + other[name])) == list(range(24)), name
    assert chief["all_rows"] != other["all_rows"]
    assert not {x % 1 for x in chief["by_hand"]} & {x % 1 for x in other["by_hand"]}


def a_file_with_only_the_chiefs_state(folder):
    """As release 0.2 wrote it."""

    def job(strategy, rank):
        shares.KEY += "" if (folder / "checkpoint").exists() else "-unknown"
        noise = keras.layers.GaussianNoise(1.0, seed=1 + rank)
        batches = (
            Dataset.range(8, output_type=tf.float32).batch(2).map(lambda x: noise(x, training=True))
        )
        data = tce.ResumableDataset(strategy.experimental_distribute_dataset(batches))
        if not (manager := manager_of(folder, data=data)).restore_or_initialize():
            list(data), next(iter(data)), manager.save()
        return [local(strategy, batch) for batch in data], said

    first, second = on_workers(2, job), on_workers(2, job)
    assert first == second and len(first[0][0]) == 3, (first, second)


def fitting(folder, stop=None, **options):
    def job(strategy, rank):
        keras.utils.set_random_seed(1)
        with strategy.scope():
            layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input([4]), *layers])
            model.compile(keras.optimizers.SGD(use_ema=True), "mse")
        steps, x = [], np.random.default_rng(0).random((36, 4), "float32")

        def count(batch, logs):
            steps.append(batch)
            if (len(steps), rank) == stop:
                os.kill(os.getpid(), signal.SIGTERM)

        data = Dataset.from_tensor_slices((x, x[:, :1])).shuffle(36, seed=1).batch(6).prefetch(2)
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=count)]
        with contextlib.suppress(SystemExit) if options else contextlib.nullcontext():
            tce.fit(
                model, data, directory=folder, epochs=3, verbose=0, callbacks=callbacks, **options
            )
        return len(steps), [weight.tolist() for weight in model.get_weights()], said

    return job


def latest_step(folder):
    step = max(int(path.stem.removeprefix("ckpt-")) for path in folder.glob("*.index"))
    assert step in (7, 8)
    return step


def fit_stops_on_all(folder):
    whole = on_workers(2, fitting(folder / "whole"))
    assert on_workers(2, fitting(folder / "run", (7, 1))) == [143, 143]
    stopped_at = latest_step(folder / "run")
    limited = on_workers(2, fitting(folder / "run", time_limit=datetime.timedelta(0)))
    resumed = on_workers(2, fitting(folder / "run"))
    assert [r[0] for r in whole + limited + resumed] == [
        18,
        18,
        2,
        2,
        16 - stopped_at,
        16 - stopped_at,
    ], resumed
    assert [r[1:] for r in resumed] == [(r[1], []) for r in whole], (resumed, whole)
    assert (folder / "run" / "ckpt.fit-result.index").exists()


def fit_goes_on_with_more_workers(folder):
    assert on_workers(2, fitting(folder, (7, 0))) == [143, 143]
    stopped_at, resumed = latest_step(folder), on_workers(3, fitting(folder))
    assert [steps for steps, *_ in resumed] == [18 - stopped_at] * 3, resumed


GROUPS = {
    "loops": [
        a_random_worker_is_stopped,
        every_outcome_is_the_same_on_all,
        a_large_state_raises_on_all,
        a_chief_that_saves_alone_is_told_why,
        a_sigterm_before_the_block_stops_all,
    ],
    "numbers": [
        a_failed_check_raises_on_all,
        own_state_on_another_number,
        unasked_state_is_each_workers_own,
        the_same_global_batches_on_another_number,
        workers_share_the_seed_of_one_stream,
        a_file_with_only_the_chiefs_state,
        the_golden_checkpoints_open,
    ],
    "fits": [fit_stops_on_all, fit_goes_on_with_more_workers],
}

if __name__ == "__main__":
    for case in GROUPS.get(sys.argv[2]) or [globals()[sys.argv[2]]]:
        case(pathlib.Path(sys.argv[1]) / case.__name__)
        print(case.__name__, flush=True)
