"""Tests the update against a reference Adam, and dropout, partitioning and checkpoints."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from mql_tf.config.hyperparameters import TrainConfig
from tests import samples
from trainers.distribute import strategies
from trainers.job import partitioning
from trainers.train import create_training_context
from trainers.training.checkpoints import Checkpointer
from trainers.training.state import TrainState
from trainers.training.step import StepFunctions


@pytest.mark.parametrize("max_partition_size", [100, 2])
def test_update_matches_reference_adam(max_partition_size):
    rng, beta = np.random.default_rng(0), 0.9
    config = TrainConfig(
        learning_rate=0.1, clip_norm=1, warmup_steps=3, averaging=0.2, weight_decay=0.5
    )
    weights = [rng.standard_normal((3, 2)), rng.standard_normal(4)]
    variables = [keras.Variable(w, dtype="float32") for w in weights]
    state = TrainState(variables, config, "float32", max_partition_size=max_partition_size)
    first_moment, second_moment, ema_weights = [0, 0], [0, 0], list(weights)
    for t, stddev in enumerate([0.1, 30, 1, 5], start=1):
        summed_gradients = [rng.normal(0, stddev, w.shape) for w in weights]
        gradients = state.partition_gradients(
            [tf.constant(g, tf.float32) for g in summed_gradients]
        )
        totals = [tf.constant([0.0, 0, 5]), *gradients]
        result = StepFunctions(None, [], config).apply_update(
            state, totals, tf.constant(t - 1, tf.int64)
        )
        norm, learning_rate = (
            np.sqrt(sum((g**2).sum() for g in summed_gradients)) / 5,
            0.1 * min(1, t / 3),
        )
        assert float(result[-1]) == pytest.approx(norm, rel=1e-5)
        for i, gradient in enumerate(g / 5 / max(norm, 1) for g in summed_gradients):
            first_moment[i] = beta * first_moment[i] + (1 - beta) * gradient
            second_moment[i] = 0.999 * second_moment[i] + 0.001 * gradient**2
            delta = first_moment[i] / (1 - beta**t) / np.sqrt(second_moment[i] / (1 - 0.999**t))
            weights[i] = weights[i] - learning_rate * (delta + (0.5 * weights[i] if i == 0 else 0))
            decay = min(0.2, t / (t + 9))
            ema_weights[i] = decay * ema_weights[i] + (1 - decay) * weights[i]
    for actual, expected in zip(
        state.read_weights() + state.read_weights(for_inference=True),
        weights + ema_weights,
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_dropout_masks_differ_across_replicas(toy_dataset, dropout):
    settings = samples.TINY_SETTINGS["htreemn"] | samples.NO_REGULARIZATION | {"dropout": dropout}
    strategy = strategies.create_strategy("mirrored", None)
    context = create_training_context(
        samples.create_job(toy_dataset.directory, "htreemn", "unused", **settings), strategy, None
    )
    batch = next(iter(context.training_pipeline.create_dataset()))

    @tf.function(autograph=False)
    def compute_losses(step):
        compute_replica_loss = tf.autograph.experimental.do_not_convert(
            lambda: context.step_functions.compute_gradients(
                context.state.read_weights(), lambda _: batch, step
            )[0][0]
        )
        return strategy.experimental_local_results(strategy.run(compute_replica_loss))

    actual = [
        float(loss) for step in (0, 1) for loss in compute_losses(tf.constant(step, tf.int64))
    ]
    assert len(set(actual)) == (4 if dropout else 1)


@pytest.mark.parametrize("seed", range(10))
def test_partition_coverage_and_balance(seed):
    rng = np.random.default_rng(seed)
    shapes = [(349_184, 4096), *((int(n), 1024) for n in rng.integers(1, 5000, 30)), (7,)]
    server_count = int(rng.integers(1, 150))
    partitions = partitioning.partition_variables(shapes, server_count)
    for index, shape in enumerate(shapes):
        rows = [partition.rows for partition in partitions if partition.variable_index == index]
        assert [r.start for r in rows] + [shape[0]] == [0] + [r.stop for r in rows]
    loads = partitioning.compute_server_loads(shapes, server_count)
    assert sum(loads) == sum(np.prod(shape) for shape in shapes)
    assert max(loads) < 1.25 * np.mean(loads)
    assert max(partition.size for partition in partitions) * 4 < 2**30


def test_restore_with_different_partitioning(tmp_path):
    values = np.random.default_rng(0).standard_normal((700, 500))

    def create_partitioned_state(max_size, initial_value):
        weight = keras.Variable(initial_value, dtype="float32", name="w")
        return TrainState([weight], TrainConfig(averaging=0.5), "float32", 0, max_size)

    saved_state = create_partitioned_state(200_000, values)
    restored_state = create_partitioned_state(50_000, 0 * values)
    gradients, one = saved_state.partition_gradients([tf.constant(values, tf.float32)]), tf.ones([])
    saved_state.apply_gradients(gradients, one, one, tf.zeros([], tf.int64), one)
    assert (len(saved_state.shards), len(restored_state.shards)) == (2, 7)
    Checkpointer(saved_state.shards).save_training_state(str(tmp_path / "c/variables"))
    Checkpointer(restored_state.shards).restore_training_state(str(tmp_path / "c/variables"))
    for slot in ("weight", "first_moment", "second_moment", "average"):
        merged_values = (
            tf.concat([getattr(s, slot) for s in x.shards], 0)
            for x in (saved_state, restored_state)
        )
        np.testing.assert_array_equal(*merged_values)


def test_devices_save_in_parallel():
    """Places two shards on two logical CPUs, and checks that no save op waits for another."""
    state = TrainState([keras.Variable("ones", (4, 2))], TrainConfig(), "float32", 0, 4)
    shards = [dataclasses.replace(s, device=f"CPU:{i}") for i, s in enumerate(state.shards)]
    checkpointer = Checkpointer(shards)
    graph = checkpointer._save_shards.get_concrete_function(tf.constant(""), True).graph
    save_ops = [op for op in graph.get_operations() if op.type == "SaveV2"]

    def list_ancestors(op):
        parents = [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
        return [ancestor for parent in parents for ancestor in (parent, *list_ancestors(parent))]

    assert [op.device for op in save_ops] == ["/device:CPU:0", "/device:CPU:1"]
    assert not any(other in list_ancestors(op) for op in save_ops for other in save_ops)
    (merge_op,) = (op for op in graph.get_operations() if op.type == "MergeV2Checkpoints")
    assert set(save_ops) <= set(list_ancestors(merge_op))
