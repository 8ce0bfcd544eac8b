"""Tests that each shard of each step is added exactly once, in any order of arrival."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from mql_tf.config.hyperparameters import TrainConfig
from trainers.distribute import aggregation
from trainers.distribute.worker_constants import WorkerConstants
from trainers.training.state import TrainState

MAX_SHARD_COUNT = 6


def create_aggregator(initial_values, wire_dtype="float32"):
    variables = [keras.Variable(values, dtype="float32") for values in initial_values]
    state = TrainState(variables, TrainConfig(), wire_dtype, max_partition_size=20_000)
    return state, aggregation.GradientAggregator(state, wire_dtype, MAX_SHARD_COUNT)


@pytest.mark.parametrize("seed", range(3))
def test_late_and_repeated_gradients_are_dropped(seed, monkeypatch):
    monkeypatch.setattr(aggregation, "MAX_PARTITION_SIZE", 30_000)  # Two buckets.
    rng, shapes = np.random.default_rng(seed), [(200, 200), (3,)]
    state, aggregator = create_aggregator(map(np.zeros, shapes))

    @tf.function(autograph=False)
    def add_gradient(key):
        step, index = tf.unstack(key)
        value = tf.cast((step + 1) * 2**index, tf.float32)  # The sum identifies its terms.
        gradients = state.partition_gradients([tf.fill(shape, value) for shape in shapes])
        aggregator.add_gradients(gradients, step, index)

    add_gradient = add_gradient.get_concrete_function(tf.TensorSpec([2], tf.int64))
    earlier_keys = []
    with ThreadPoolExecutor(8) as executor:
        for step in range(30):
            shard_count = int(rng.integers(1, MAX_SHARD_COUNT + 1))
            keys = [(step, index) for index in range(shard_count)]
            earlier_keys += keys
            arrivals = rng.permutation([*keys, *keys, *rng.choice(earlier_keys, 6)])
            list(executor.map(add_gradient, tf.unstack(arrivals)))
            counts = aggregator.count_shards(tf.constant(step, tf.int64))
            assert counts.numpy().tolist() == [shard_count] * 2
            for gradient in aggregator.take_gradients():
                np.testing.assert_array_equal(gradient, (step + 1) * (2**shard_count - 1))


def test_earlier_chief_cannot_add_gradients():
    _, old_aggregator = create_aggregator([np.zeros(3)])
    _, aggregator = create_aggregator([np.zeros(3)])
    index = tf.zeros([], tf.int64)
    old_aggregator.add_gradients([tf.fill([3], 5.0)], index + 9, index)
    aggregator.add_gradients([tf.ones([3])], index, index)
    np.testing.assert_array_equal(aggregator.take_gradients(), [[1, 1, 1]])


def test_workers_read_only_published_weights():
    values = [np.random.default_rng(0).standard_normal(shape) for shape in [(300, 100), (5,)]]
    state, aggregator = create_aggregator(values, "bfloat16")
    aggregator.publish_weights()
    state.shards[0].weight.assign_add(tf.ones_like(state.shards[0].weight))
    for actual, expected in zip(aggregator.read_weights(), values, strict=True):
        assert actual.dtype == tf.bfloat16
        np.testing.assert_allclose(tf.cast(actual, tf.float32), expected, rtol=2**-8)


def test_large_constants_are_read_once_and_not_in_the_graph(tmp_path):
    rng = np.random.default_rng(0)
    values = [rng.random((500, 300), np.float32), np.arange(3), rng.random(5000, np.float32)]
    constants = WorkerConstants(values, str(tmp_path / "constants"))
    function = tf.function(constants.read_values, autograph=False).get_concrete_function()
    assert function.graph.as_graph_def().ByteSize() < 10_000
    first_values = function()
    (tmp_path / "constants").unlink()
    for actual, expected in zip([*first_values, *function()], 2 * values, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_no_server_waits_for_another():
    """Places two buckets on two logical CPUs, and checks that no op on one feeds the other."""
    state = TrainState([keras.Variable("ones", (4, 2))], TrainConfig(), "float32", 0, 4)
    state.shards = [dataclasses.replace(s, device=f"CPU:{i}") for i, s in enumerate(state.shards)]
    aggregator = aggregation.GradientAggregator(state, "float32", MAX_SHARD_COUNT)

    @tf.function(autograph=False)
    def exchange_values(index):
        aggregator.add_gradients(state.partition_gradients(aggregator.read_weights()), index, index)

    graph = exchange_values.get_concrete_function(tf.zeros([], tf.int64)).graph
    server_ops = [op for op in graph.get_operations() if op.device]
    assert len({op.device for op in server_ops}) == 2
    for op in server_ops:
        assert {parent.device for parent in op.control_inputs} <= {op.device}, op.name
