"""Injects faults into a cluster of real processes, whose model counts the updates applied to it."""

import contextlib
import json
import os
import re
import shutil
import signal
import threading
import time

import pytest
import tensorflow as tf

from mql_tf.runs.run import Run
from mql_tf.runtime.process_group import ProcessGroup
from tests import samples
from tests.processes import wait_until

pytestmark = pytest.mark.slow
RECOVERY_SECONDS = 30
# A non-trainable weight moves by the mean of the shards' changes, weighted by question count. So
# each counter gains exactly 1 per update, unless a server drops a gradient or adds one twice.
LEDGER_MODEL = """
import keras, tensorflow as tf
import mql_tf

class Counter(keras.layers.Layer):
    def build(self, input_shape):
        self.counts = [
            self.add_weight((size,), "zeros", trainable=False, name=f"count_{size}")
            for size in (60_000, 60_001)  # The largest variables, so each server gets one.
        ]

    def call(self, x, training=False):
        for count in self.counts if training else ():
            count.assign(count + 1)
        return x

class Ledger(mql_tf.VideoQaModel):
    def create_encoder(self):
        self.dense, self.counter = keras.layers.Dense(self.config.width), Counter()

    def encode_questions(self, inputs, seed):
        vectors = self.dense(tf.reduce_mean(inputs.words, 1))
        return mql_tf.EncoderOutput(self.counter(vectors), {})
"""
SETTINGS = {"width": 8, "components": 0, "batch_size": 8, "questions_per_video": 1}
SETTINGS |= {"precision": "float32", "checkpoint_seconds": 1, "epochs": 10**5, "patience": 10**5}
TASK_COUNTS = {"chief": 1, "ps": 2, "worker": 4}


class ManualCluster:
    """Starts tasks from TF_CONFIG, and restarts none by itself."""

    def __init__(self, process_group, data_directory, directory):
        self.process_group, self.directory, self.tasks = process_group, directory, {}
        (directory / "ledger.py").write_text(LEDGER_MODEL)
        ports = iter(range(2220, 2230))
        self.jobs = {
            job: [f"127.0.0.1:{next(ports)}" for _ in range(n)] for job, n in TASK_COUNTS.items()
        }
        self.out = directory / "run"
        self.flags = {"data": data_directory, "model": f"{directory}/ledger.py:Ledger"}
        self.flags |= {"out": self.out, **SETTINGS}

    def start_task(self, name, **settings):
        job, index = name.split()
        config = json.dumps({"cluster": self.jobs, "task": {"type": job, "index": index}})
        environment = {"TF_CONFIG": config, "no_grpc_proxy": "127.0.0.1"}
        command = samples.create_command("train", *samples.format_flags(self.flags | settings))
        with (self.directory / f"{name}.log").open("w") as log:
            self.tasks[name] = self.process_group.start(
                command,
                env=os.environ | environment | {"MQL_PROGRESS_SECONDS": "0"},
                stdout=log,
                stderr=log,
            )

    def kill_task(self, name):
        self.tasks[name].kill()
        self.tasks[name].wait()

    def read_chief_log(self):
        return (self.directory / "chief 0.log").read_text()

    def read_step(self):
        return int([0, *re.findall(r"training: (\d+)/", self.read_chief_log())][-1])

    def wait_for_updates(self, timeout=RECOVERY_SECONDS):
        start_step = self.read_step()
        wait_until(lambda: self.read_step() >= start_step + 3, timeout)

    @contextlib.contextmanager
    def expect_log(self, pattern):
        """Waits, after the block, for the chief to log `pattern` and then apply further updates."""
        offset = len(self.read_chief_log())
        yield
        try:
            wait_until(lambda: re.search(pattern, self.read_chief_log()[offset:]))
        except AssertionError:
            pytest.fail(f"No {pattern!r} in:\n{self.read_chief_log()[-3000:]}")
        self.wait_for_updates()

    def run_nft(self, rules):
        assert self.process_group.start(["nft", rules]).wait() == 0

    def assert_checkpoint_is_exact(self):
        """Checks the latest checkpoint, while no chief is running, and returns its step."""
        run = Run.open(self.out)
        status = run.read_status()
        reader = tf.train.load_checkpoint(run.get_checkpoint_prefix(status.latest))
        names = [n for n in reader.get_variable_to_shape_map() if re.match("weight/.*/count_", n)]
        assert len(names) == 2 and status.latest == f"step-{status.step}"
        for name in names:
            assert reader.get_tensor(name) == pytest.approx(status.step, abs=0.02)
        return status.step


@contextlib.contextmanager
def throttle_process(process):
    """Suspends `process` for over 90% of the time."""
    stop_event = threading.Event()

    def alternate_signals():
        while not stop_event.wait(0.005):
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.2)
            process.send_signal(signal.SIGCONT)

    (thread := threading.Thread(target=alternate_signals)).start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


@pytest.fixture(scope="module")
def cluster(toy_dataset, tmp_path_factory):
    """The tests below run in order on this cluster. Worker 3 is absent at first."""
    with ProcessGroup(isolate_network=True) as group:
        cluster = ManualCluster(group, toy_dataset.directory, tmp_path_factory.mktemp("cluster"))
        for name in ("chief 0", "ps 0", "ps 1", "worker 0", "worker 1", "worker 2"):
            cluster.start_task(name)
        cluster.wait_for_updates(timeout=200)
        yield cluster


def test_late_worker_joins(cluster):
    with cluster.expect_log("Training with 4 of 4 workers"):
        cluster.start_task("worker 3")


def test_suspended_worker(cluster):
    with cluster.expect_log(r"worker 1 \(127.0.0.1:2224\) is not responding"):
        cluster.tasks["worker 1"].send_signal(signal.SIGSTOP)
        cluster.wait_for_updates()
    with cluster.expect_log("Connected worker 1. Training with 4 of 4"):
        cluster.tasks["worker 1"].send_signal(signal.SIGCONT)


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_network_partition(cluster):
    chain = "chain input { type filter hook input priority 0; tcp dport 2223 drop; }"
    with cluster.expect_log(r"worker 0 \(127.0.0.1:2223\) is not responding"):
        cluster.run_nft(f"table inet partition {{ {chain}; }}")
        cluster.wait_for_updates()
    with cluster.expect_log("Connected worker 0. Training with 4 of 4"):
        cluster.run_nft("delete table inet partition")


def test_straggler(cluster):
    worker = cluster.tasks["worker 2"]
    with throttle_process(worker), cluster.expect_log(r"worker 2 is \d+ times slower"):
        cluster.wait_for_updates()


def test_worker_rejoins_while_another_is_lost(cluster):
    with cluster.expect_log("Connected worker 1. Training with 3 of 4"):
        cluster.kill_task("worker 0")
        cluster.kill_task("worker 1")
        cluster.start_task("worker 1")
        cluster.wait_for_updates()
    assert re.search(r"worker 0 \(127.0.0.1:2223\) failed", cluster.read_chief_log())
    # With the others gone, only the restarted worker can make progress.
    cluster.kill_task("worker 2")
    cluster.kill_task("worker 3")
    cluster.wait_for_updates()
    assert cluster.tasks["chief 0"].poll() is None


def test_no_gradient_is_lost_or_repeated_across_restarts(cluster):
    cluster.kill_task("chief 0")
    first_step = cluster.assert_checkpoint_is_exact()
    cluster.start_task("worker 2")
    cluster.start_task("chief 0")
    wait_until(lambda: Run.open(cluster.out).read_status().step > first_step)
    cluster.kill_task("ps 1")
    assert cluster.tasks["chief 0"].wait(60) == 175
    assert "ps 1 (127.0.0.1:2222)" in cluster.read_chief_log()
    second_step = cluster.assert_checkpoint_is_exact()

    cluster.start_task("ps 1")
    cluster.start_task("chief 0")
    wait_until(lambda: Run.open(cluster.out).read_status().step > second_step)
    cluster.tasks["chief 0"].terminate()  # It abandons the update in progress.
    assert cluster.tasks["chief 0"].wait(60) == 143
    final_step = cluster.assert_checkpoint_is_exact() + 10
    cluster.start_task("chief 0", max_steps=final_step)
    live_tasks = ["chief 0", "ps 0", "ps 1", "worker 1", "worker 2"]
    assert [cluster.tasks[name].wait(150) for name in live_tasks] == [0] * len(live_tasks)
    status = Run.open(cluster.out).read_status()
    assert status.finished and status.step == final_step
    cluster.start_task("worker 0", max_steps=final_step)  # A restart after the run has finished.
    assert cluster.tasks["worker 0"].wait(100) == 0
