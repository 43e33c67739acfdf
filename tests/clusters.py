"""Programs for real clusters of processes. Their servers bind every interface, so the tests run

    python -m tests.clusters SCENARIO DIR

in a network namespace. Each scenario asserts what it expects.
"""

import atexit
import contextlib
import json
import logging
import os
import pathlib
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback

import numpy as np
import tensorflow as tf

import tf_ckpt_ext as tce
from tf_ckpt_ext._src import compat

EXAMPLE = pathlib.Path(__file__).resolve().parent.parent / "examples" / "multi_worker.py"
_ports = iter(range(20000, 30000))


def addresses(count):
    return [f"localhost:{next(_ports)}" for _ in range(count)]


class Fork:
    """As a `subprocess.Popen`, but it need not import TensorFlow again. This process runs no op."""

    def __init__(self, work, config):
        read, write = os.pipe()
        self.pid, self.returncode = os.fork(), None
        if not self.pid:
            os.dup2(write, 1), os.environ.update(TF_CONFIG=json.dumps(config))
            self._run(work)
        os.close(write)
        self.stdout = os.fdopen(read)

    def _run(self, work):
        code = 1
        try:
            np.random.seed(), work()
            code = 0
        except SystemExit as stop:
            code = stop.code
        except BaseException:
            traceback.print_exc()
        finally:
            for thread in threading.enumerate():
                thread.daemon or thread is threading.current_thread() or thread.join(1)
            atexit._run_exitfuncs(), sys.stdout.flush()
            # An interpreter takes longer to end. gRPC needs that to send a collective's last reply.
            time.sleep(0.25)
            os._exit(code)

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def wait(self):
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


@contextlib.contextmanager
def started(cluster, tasks, program, folder):
    def example():
        sys.argv[1:] = [str(folder)]
        runpy.run_path(str(program))

    work = example if program == EXAMPLE else lambda: program(folder)
    configs = ({"cluster": cluster, "task": {"type": job, "index": n}} for job, n in tasks)
    processes = [Fork(work, config) for config in configs]
    try:
        yield processes
    finally:
        for process in processes:
            process.send_signal(signal.SIGKILL), process.wait()


def workers(count, *arguments):
    tasks = [("worker", index) for index in range(count)]
    return started({"worker": addresses(count)}, tasks, *arguments)


def outputs(processes, code=0):
    signal.alarm(120)
    printed = [process.stdout.read() for process in processes]
    for process in processes:
        process.wait()
    signal.alarm(0)
    assert [process.returncode for process in processes] == [code] * len(processes), printed
    return printed


def run_workers(count, *arguments):
    with workers(count, *arguments) as processes:
        return outputs(processes)


def values(directory):
    """It starts no runtime, so this process can still fork."""
    reader = tf.train.load_checkpoint(str(directory))
    keys = [key for key in reader.get_variable_to_shape_map() if key.startswith(("model", "opt"))]
    return {key: reader.get_tensor(key).tobytes() for key in keys}


def kill_and_resume(folder):
    """The example has no seed, so the run that is killed starts from a copy of the other."""
    with workers(2, EXAMPLE, folder / "whole") as processes:
        for _ in range(3):
            assert processes[1].stdout.readline()
        processes[0].send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, processes[0].pid, os.WSTOPPED)
        shutil.copytree(folder / "whole", folder / "killed")
        processes[0].send_signal(signal.SIGCONT)
        outputs(processes)
    with workers(2, EXAMPLE, folder / "killed") as (_, second):
        for _ in range(3):
            assert second.stdout.readline()
        second.send_signal(signal.SIGKILL)
    assert values(folder / "whole") != values(folder / "killed")
    first_lines = {text.splitlines()[0] for text in run_workers(2, EXAMPLE, folder / "killed")}
    assert len(first_lines) == 1 and "resumed from" in first_lines.pop()
    assert values(folder / "whole") == values(folder / "killed") != {}
    assert sorted(os.listdir(folder)) == ["killed", "whole"]
    assert len(os.listdir(folder / "killed")) == 6


def checking(folder):
    """The second run is the first one again, and the third has other data on the second worker."""
    said = [run_workers(2, checking_worker, folder / f"{n}") for n in (0, 0, 1)]
    assert said[:2] == [["", ""], ["The 3 steps that were done again are identical.\n", ""]], said
    assert "first at step 2" in said[2][0] and not said[2][1], said


def checking_worker(folder):
    logging.getLogger("absl").addHandler(logging.StreamHandler(sys.stdout))
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weight = tf.Variable([1.0, 2.0], aggregation=tf.VariableAggregation.MEAN)
        step = tf.Variable(0, trainable=False)
    pull = 1.0 + int(folder.name) * strategy.cluster_resolver.task_id
    train = tf.function(lambda: strategy.run(lambda: weight.assign_add([pull, pull])))
    manager = tce.CheckpointManager(
        tce.Checkpoint(weight=weight, step=step),
        folder.parent / "run",
        1,
        step_counter=step,
        checkpoint_interval=9,
        check_resume=True,
    )
    manager.restore_or_initialize()
    while step < 5:
        train(), step.assign(step + 1), manager.save()


def shared_state(folder):
    assert run_workers(2, shared_state_worker, folder) == ["fresh\n"] * 2
    newest = folder / "run" / "ckpt-2.data-00000-of-00001"
    newest.write_bytes(b"!" + newest.read_bytes()[1:])
    assert run_workers(2, shared_state_worker, folder) == ["ckpt-1 3.0 1\n"] * 2
    (alone,) = run_workers(1, shared_state_worker, folder)
    assert "the number of workers was 2, is 1" in alone


def shared_state_worker(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    number = strategy.cluster_resolver.task_id
    with strategy.scope():
        total = tf.Variable(
            0.0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )

    def shard(context):
        return (
            tf.data.Dataset.range(8).shard(2, context.input_pipeline_id).shuffle(4, seed=1).batch(1)
        )

    data = tce.ResumableDataset(strategy.distribute_datasets_from_function(shard))
    manager = tce.CheckpointManager(
        tce.Checkpoint(total=total, data=data), folder / "run", 3, async_save=True
    )
    try:
        path = manager.restore_or_initialize()
    except tce.errors.PipelineChangedError as error:
        return print(error)
    if path:
        return print(os.path.basename(path), total.numpy(), data.position)
    for _ in range(2):
        next(iter(data))
        strategy.run(lambda: total.assign_add(number + 1.0))
        saved = manager.save()
        assert manager.latest_checkpoint == saved
    path = tce.Saver({"total": total}).save(None, folder / "saver" / "m")
    assert tf.train.load_variable(path, "total") == 6
    print("fresh")


def history(folder):
    with workers(2, history_worker, folder) as processes:
        first, second = outputs(processes)
    assert first == second and "ckpt-" in first, (first, second)
    assert tf.train.latest_checkpoint(str(folder)) == first.split()[0]
    assert list(folder.glob("*.rolled-back.index"))


def history_worker(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        step = tf.Variable(0)
    manager = tce.CheckpointManager(tce.Checkpoint(step=step), folder, 99, save_every_seconds=0.2)
    saved = {}
    while len(saved) < 3:
        step.assign(step + 1)
        time.sleep(0.03 * strategy.cluster_resolver.task_id)  # Their clocks must not decide alone.
        if path := manager.save():
            saved[path] = step.numpy()
    manager.rollback(min(saved))
    assert step.numpy() == saved[min(saved)] and manager.latest_checkpoint == min(saved)
    print(min(saved), saved)


def lagging(folder):
    first, second = run_workers(2, lagging_worker, folder)
    assert first == second == f"{folder}/ckpt-1\n", (first, second)


def lagging_worker(folder):
    """The chief would end long before the other worker, if it did not wait."""
    number = tf.distribute.MultiWorkerMirroredStrategy().cluster_resolver.task_id
    manager = tce.CheckpointManager(tce.Checkpoint(), folder, 1, save_every_seconds=3600)
    for _ in range(150):
        time.sleep(0.1 * number)
        manager.save()
    print(manager.save(check_interval=False))
    with contextlib.suppress(tf.errors.DeadlineExceededError):
        print(
            "Kept:",
            compat.context().get_config_key_value("tf_ckpt_ext/call of save/batch-0/1", 100),
        )


def fitting(folder):
    whole = run_workers(2, fitting_worker, folder / "whole")
    with workers(2, fitting_worker, folder / "stopped") as processes:
        outputs(processes, code=3)
    resumed = run_workers(2, fitting_worker, folder / "stopped")
    assert [text.split(" ", 1)[0] for text in whole + resumed] == ["18", "18", "11", "11"]
    assert len({text.split(" ", 1)[1] for text in whole + resumed}) == 1, (whole, resumed)


def fitting_worker(folder):
    """In a new folder named "stopped", it fails in the second epoch."""
    keras, steps, should_stop = tf.keras, [], folder.name == "stopped" and not folder.exists()
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        keras.utils.set_random_seed(1)
        model = keras.Sequential(
            [keras.Input([4]), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        )
        model.compile("adam", "mse", metrics=["mae"])

    def count(batch, logs):
        steps.append(batch)
        if should_stop and len(steps) == 8:
            sys.exit(3)

    x = np.random.default_rng(0).random((48, 4), "float32")
    options = {"epochs": 3, "batch_size": 8, "verbose": 0, "save_freq": 1}
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=count)
    logs = tce.fit(model, x, x[:, :1], directory=folder, callbacks=[counter], **options).history
    print(len(steps), logs, [weight.tolist() for weight in model.get_weights()])


def waiting(folder):
    with workers(2, waiting_worker, folder) as (_, second):
        assert "the chief" in second.stdout.readline()
        second.send_signal(signal.SIGINT)
        assert second.stdout.readline() == "interrupted\n"


def waiting_worker(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger("absl").addHandler(logging.StreamHandler(sys.stdout))
    number = tf.distribute.MultiWorkerMirroredStrategy().cluster_resolver.task_id
    tce.Checkpoint(v=tf.Variable(1)).write(folder / "common")
    try:
        tce.Checkpoint(v=tf.Variable(1)).write(folder / f"name{number}")
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    time.sleep(600)


def preemption(folder):
    with workers(2, preemption_worker, folder) as processes:
        assert [process.stdout.readline() for process in processes] == ["0\n"] * 2
        processes[1].send_signal(signal.SIGTERM)
        outputs(processes, code=42)
    step = tf.train.load_variable(str(folder), "step/.ATTRIBUTES/VARIABLE_VALUE")
    assert step > 0 and run_workers(2, preemption_worker, folder) == [f"{step}\n"] * 2


def preemption_worker(folder):
    os.environ["GCE_METADATA_IP"] = "127.0.0.1:9"  # Else the handler looks for a cloud's server.
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        step = tf.Variable(0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
    manager = tce.CheckpointManager(tce.Checkpoint(step=step), folder, 1, async_save=True)
    config = tf.distribute.experimental.TerminationConfig(exit_fn=lambda: sys.exit(42))
    handler = tf.distribute.experimental.PreemptionCheckpointHandler(
        strategy.cluster_resolver, manager, termination_config=config
    )
    print(step.numpy(), flush=True)

    @tf.function
    def train():  # The handler needs the workers in step, as a collective op keeps them.
        return strategy.reduce("sum", strategy.run(lambda: tf.identity(step.assign_add(1))), None)

    for _ in range(0 if step.numpy() else 1_000_000):
        handler.run(train).numpy()


def server(_):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id).join()


@contextlib.contextmanager
def servers():
    cluster = {"ps": addresses(2), "worker": addresses(1)}
    with started(cluster, [("ps", 0), ("ps", 1), ("worker", 0)], server, "-"):
        yield tf.train.ClusterSpec(cluster)


def parameter_servers(folder):
    table = np.arange(24, dtype="float32").reshape(12, 2)
    with servers() as cluster:
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
        partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
        strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)

        def make(shards, value):
            partitioner._num_shards = shards
            with strategy.scope():
                return tce.Checkpoint(table=tf.Variable(value), step=tf.Variable(value.max()))

        saved = make(2, table)
        manager = tce.CheckpointManager(saved, folder / "run", 1, async_save=True)
        path = manager.save()
        saved.table.assign(table * 0)
        manager.sync()
        assert len(list(folder.glob("run/*.data-*"))) == 3  # Each server's, and this process's.
        for shards in (1, 3):
            live = make(shards, table * 0)
            live.restore(path, strict=True).assert_consumed()
            assert (tf.convert_to_tensor(live.table).numpy() == table).all() and live.step == 23
        by_name = tce.Saver({"t": live.table, "s": live.step}, sharded=True).save(
            None, folder / "m"
        )
        tce.Saver({"t": saved.table}).restore(None, by_name)
        assert (tf.convert_to_tensor(saved.table).numpy() == table).all()
        assert tce.verify(folder / "run").ok


def remote_variables(folder):
    with servers() as cluster:
        tf.config.experimental_connect_to_cluster(cluster)
        with tf.device("/job:ps/task:0"):
            variable = tf.Variable(tf.zeros([1 << 20]))
        manager = tce.CheckpointManager(tce.Checkpoint(v=variable), folder, 1)
        for number in range(1, 11):
            variable.assign(tf.fill([1 << 20], float(number)))
            manager.save()
            variable.assign(tf.zeros([1 << 20]))
            assert manager.restore_or_initialize().endswith(f"-{number}")
            assert (variable.numpy() == number).all()


def graph_cluster(folder):
    v1 = tf.compat.v1
    with servers() as cluster:
        for shards in (2, 3):
            target = f"grpc://{cluster.task_address('worker', 0)}"
            with tf.Graph().as_default(), v1.Session(target) as session:
                with (
                    v1.device(v1.train.replica_device_setter(cluster=cluster)),
                    v1.container(f"c{shards}"),
                ):
                    partitioner = v1.fixed_size_partitioner(shards)
                    table = v1.get_variable("table", [12, 2], partitioner=partitioner)
                saver = tce.Saver(sharded=True)
                if shards == 2:
                    session.run(v1.global_variables_initializer())
                    saved = session.run(tf.convert_to_tensor(table))
                    saver.save(session, folder / "m")
                else:
                    saver.restore(session, folder)
                    assert (session.run(tf.convert_to_tensor(table)) == saved).all()
    assert len(list(folder.glob("m.data-*-of-00002"))) == 2


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # So that the workers are killed.
    globals()[sys.argv[1]](pathlib.Path(sys.argv[2]))
    if sys.argv[1] in ("parameter_servers", "remote_variables"):
        os._exit(0)  # At exit TensorFlow would wait for the dead servers.
