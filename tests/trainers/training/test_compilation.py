"""Tests the step that XLA compiles against the uncompiled one, and its GPU kernels."""

import dataclasses
import functools
import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.data.layout.buckets import BatchLimits, Buckets
from mql_tf.models import registry
from mql_tf.runs.run import Run
from tests import batches, fast_model, samples
from trainers.job.job import WorkerHardware
from trainers.training.state import TrainState
from trainers.training.step import StepFunctions

pytestmark = pytest.mark.slow

STEP = np.int64(3)
CONFIG = TrainConfig(learning_rate=0.01, clip_norm=0.5, label_smoothing=0.1, averaging=0.5)
SETTINGS = {"dropout": 0.2, "word_dropout": 0.1, "feature_noise": 0.3, "video_dropout": 0.2}
SETTINGS |= {"answer_text": True, "components": 3, "state_dropout": 0.2}
DIMENSIONS = dataclasses.replace(batches.DIMENSIONS, state_width=3)
LIMITS = BatchLimits(videos=9, questions_per_video=7, sets_per_video=7, choices_per_question=4)
CHOICE_MODELS = {"htreemn_noh", "sql", "mlan_mql"}
STATE_MODELS = {"htreemn_noh", "treemn", "mql", "e_ss", "mlan_mql"}
DEVICE_INDEPENDENT_OPS = {"PartitionedCall", "StatefulPartitionedCall", "While", "StatelessWhile"}


def create_model(name, precision="float32"):
    settings = batches.get_small_sizes(name) | SETTINGS
    settings |= {"word_context": True} if name == "htreemn" else {}
    settings["use_states"] = name in STATE_MODELS
    config, _ = registry.resolve_hyperparameters(name, "paper", settings)
    model = registry.get_model_class(name)(config, DIMENSIONS, precision)
    batches.randomize_weights(model, np.random.default_rng(1))
    return model


def generate_batches(name, model):
    """Returns a batch with a layout, and the same batch with padding in every dimension."""
    choice_width = DIMENSIONS.answer_width if name in CHOICE_MODELS else 0
    create_batch = functools.partial(
        batches.create_random_batch,
        np.random.default_rng(0),
        set_size=model.set_size,
        choice_width=choice_width,
    )
    inputs, targets = create_batch([6, 1, 3])
    inputs = batches.add_random_states(np.random.default_rng(1), inputs, DIMENSIONS.state_width)
    buckets = Buckets.from_batches([create_batch([7, 4, 4, 5, 1, 1, 1], [9, 10])], LIMITS)
    padded_batch = buckets.pad_batch((inputs, targets), model.uses_trees)
    return (inputs.with_layout(model.uses_trees), targets), padded_batch


def create_step_functions(model, jit_compile):
    constants = [variable.numpy() for variable in model.non_trainable_variables]
    return StepFunctions(model, constants, CONFIG, jit_compile)


def trace_step(model, batch, jit_compile):
    """Returns the whole step, and the state that it updates."""
    variables = [keras.Variable(tf.cast(v.value, tf.float32)) for v in model.checkpointed_weights]
    state = TrainState(variables, CONFIG, model.compute_dtype)
    functions = create_step_functions(model, jit_compile)
    step = tf.function(lambda b: functions.train_step(state, lambda _: b, STEP), autograph=False)
    return step.get_concrete_function(batch), state


def list_ops_without_kernel(function, device_type):
    """Returns the ops of `function` for whose dtypes `device_type` has no kernel."""
    graph = function.graph.as_graph_def()
    nodes = [node for body in graph.library.function for node in body.node_def] + list(graph.node)
    assert len(nodes) > 500

    def matches_node(kernel, node):
        return kernel.device_type in (device_type, "DEFAULT") and all(
            dtype in constraint.allowed_values.list.type
            for constraint in kernel.constraint
            for attribute in [node.attr[constraint.name]]
            for dtype in ([attribute.type] if attribute.type else attribute.list.type)
        )

    get_kernels = functools.cache(lambda op: kernels.get_registered_kernels_for_op(op).kernel)
    return {
        node.op
        for node in nodes
        if node.op not in DEVICE_INDEPENDENT_OPS
        and not any(matches_node(kernel, node) for kernel in get_kernels(node.op))
    }


def assert_steps_agree(model, batch, padded_batch):
    """Compares the metrics and all gradients, with every kind of dropout and noise."""
    weights = [tf.convert_to_tensor(variable) for variable in model.checkpointed_weights]
    expected = create_step_functions(model, False).compute_gradients(weights, lambda _: batch, STEP)
    functions = create_step_functions(model, True)
    actual = functions.compute_gradients(weights, lambda _: padded_batch, STEP)
    for actual_value, expected_value in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_value, expected_value, rtol=1e-4, atol=2e-5)


# The other models are configurations or combinations of these models' layers.
@pytest.mark.parametrize(
    "name", ["htreemn", "mql", "simple", "e_sa", "e_ss", "san", "mlan_mql", "r_stan"]
)
def test_compiled_step_matches_uncompiled(name):
    model = create_model(name)
    batch, padded_batch = generate_batches(name, model)
    assert len(padded_batch[0].frames) > len(batch[0].frames)
    assert_steps_agree(model, batch, padded_batch)


@pytest.mark.parametrize("name", registry.MODELS)
def test_every_op_has_a_gpu_kernel(name):
    model = create_model(name, "bfloat16")
    batch, _ = generate_batches(name, model)
    assert list_ops_without_kernel(trace_step(model, batch, False)[0], "GPU") == set()


def test_kernel_check_finds_a_cpu_only_op():
    model = create_model("htreemn")
    inputs, targets = generate_batches("htreemn", model)[0]
    model.compute_auxiliary_loss = lambda _, words: words.to_tensor()[:, 0, 0]
    step, _ = trace_step(model, (inputs, targets), False)
    assert list_ops_without_kernel(step, "GPU") == {"RaggedTensorToTensor"}


def test_compiled_step_is_one_program():
    model = create_model("htreemn")
    step, state = trace_step(model, generate_batches("htreemn", model)[1], True)
    calls = [op for op in step.graph.get_operations() if "PartitionedCall" in op.type]
    assert [op.get_attr("_XlaMustCompile") for op in calls] == [True]
    resource_count = sum(x.dtype == tf.resource for x in calls[0].inputs)
    assert resource_count == 4 * len(state.shards)  # The weights, Adam's moments and the EMA.


def test_chain_of_128_tokens():
    rng, model = np.random.default_rng(0), create_model("htreemn")
    typical_batch = batches.create_random_batch(rng, [2, 1])
    questions = [
        batches.create_random_question(rng, 0, 128, tree=batches.create_chain_tree(128)),
        *(batches.create_random_question(rng, video) for video in (0, 1)),
    ]
    inputs = batches.create_inputs(*batches.create_random_videos(rng, 2), questions)
    batch = inputs.with_layout(use_trees=True), typical_batch[1]
    buckets = Buckets.from_batches([typical_batch], LIMITS)
    assert_steps_agree(model, batch, buckets.pad_batch(batch, use_trees=True))


def test_training_compiles_few_programs(toy_dataset, tmp_path):
    """Counts XLA's compilations, which a data-dependent constant would repeat in every step."""
    settings = {"data": toy_dataset.directory, "out": tmp_path / "run", "model": "htreemn"}
    settings |= {"width": 16, "batch_size": 48, "epochs": 4, "validate_every": 4}
    dump_flags = f"--xla_dump_to={tmp_path}/dump --xla_dump_hlo_module_re=train_batch"
    result = samples.run_mql(
        "train",
        *samples.format_flags(settings | {"jit_compile": "true"}),
        XLA_FLAGS=f"{os.environ['XLA_FLAGS']} {dump_flags}",
    )
    assert result.returncode == 0, result.stderr
    assert Run.open(tmp_path / "run").read_status().step >= 12
    programs = [path.read_text() for path in tmp_path.glob("dump/*cpu_after_optimizations.txt")]
    assert 1 <= len(programs) <= 3
    for program in programs:
        loops = re.findall(r" while\(.*", program)
        assert loops and all("known_trip_count" in loop for loop in loops)
        assert not re.search(r"\[<=|infeed|outfeed| send\(| recv\(", program)


@pytest.mark.parametrize(
    ("model", "gpu_count", "flag", "expected"),
    [
        ("htreemn", 1, "auto", True),
        ("htreemn", 0, "auto", False),
        ("htreemn", 1, "false", False),
        (fast_model.REFERENCE, 1, "auto", False),
        (fast_model.REFERENCE, 0, "true", True),
    ],
)
def test_auto_depends_on_the_workers(toy_dataset, model, gpu_count, flag, expected):
    job = samples.create_job(toy_dataset.directory, model, "unused", jit_compile=flag)
    job = dataclasses.replace(job, worker_hardware=WorkerHardware(gpu_count, has_bfloat16=True))
    assert job.jit_compile == expected
