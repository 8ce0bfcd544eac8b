"""Trains a model on a dataset, in one process or as one task of a cluster."""

import contextlib
import dataclasses
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from mql_tf.config.fields import SettingValue
from mql_tf.data.dataset import Dataset
from mql_tf.data.sample import TrainingSample
from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.models.registry import ModelReference
from mql_tf.runs.run import ADAPTED_WEIGHTS_NAME, Run
from mql_tf.runtime.progress import log_status
from trainers.distribute import devices, membership, restarts, strategies
from trainers.distribute.topology import Topology
from trainers.job import memory, run_directory, scaling, warm_start
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job
from trainers.training import events
from trainers.training.loop import TrainingLoop
from trainers.training.runner import TrainingContext
from trainers.training.step import StepFunctions


def train(
    data: files.PathLike, model: ModelReference, out: files.PathLike, **settings: SettingValue
) -> Run:
    """Trains until validation accuracy stops improving. Call it again to resume an unfinished run.

    SIGINT and SIGTERM write a checkpoint, and are then forwarded to the previous handler.
    In a cluster, every task makes the same call, before any other use of TensorFlow.

    Args:
        data: A dataset directory from `build_dataset`.
        model: A name such as `htreemn`, a subclass of `VideoQaModel`, or `FILE.py:CLASS`.
        out: The run directory.
        **settings: Fields of `RuntimeOptions`, and of the model's config or `TrainConfig`, which
            override the preset.
    """
    return run_training(TrainArguments(data, model, out, settings))


def run_training(arguments: TrainArguments, dataset: Dataset | None = None) -> Run:
    """Runs `train`. `dataset` is `arguments.data`, if the caller has opened it."""
    options, out = arguments.options, arguments.out
    strategy_name, topology = strategies.select_strategy(options.strategy, options.ps)
    devices.configure_devices(topology)
    if topology is None:
        with run_directory.open_job(arguments, dataset) as job:
            if not job.run.read_status().finished:  # A staged run may lack only its commit.
                _run_training_loop(job, strategy_name, None, lambda: None)
        return dataclasses.replace(job.run, directory=files.to_absolute_path(out))
    if options.overwrite:
        raise MqlError(
            "--overwrite would erase the run each time that a task is restarted. "
            f"Remove {out} first, or choose another --out."
        )
    if not topology.is_remote_executor:  # Only a training loop needs the global batch size.
        worker_count, gpu_count = len(topology.jobs["worker"]), devices.get_requested_gpu_count()
        arguments = dataclasses.replace(
            arguments, worker_count=worker_count, gpus_per_worker=gpu_count
        )
    return _run_cluster_task(arguments, strategy_name, topology)


def _run_cluster_task(arguments: TrainArguments, strategy_name: str, topology: Topology) -> Run:
    membership.configure_process()
    log_status(f"{topology.task_name} runs on {devices.describe_devices()}.")
    if finished_run := run_directory.find_finished_run(arguments):
        return finished_run  # The task was restarted as the run finished.
    options = arguments.options
    with contextlib.ExitStack() as stack:
        if topology.is_chief:
            job = stack.enter_context(run_directory.open_job(arguments))
            stack.enter_context(restarts.record_chief_start(job.run))
        else:
            job = Job.create(arguments)
            # The chief derives `batch_scale`, and may have written its first checkpoint just now.
            run_directory.validate_output(job.run, False, ignored_settings=["batch_scale"])
            job.validate_dataset()
        if topology.is_remote_executor:
            membership.run_server(topology, job.run, options.wait_seconds)
            return job.run
        timeout = options.wait_seconds
        hardware = membership.wait_for_quorum(topology, job.run, options.min_workers, timeout)
        job = dataclasses.replace(job, worker_hardware=hardware)
        with membership.start_watchdog(topology, timeout) as heartbeat:
            _run_training_loop(job, strategy_name, topology, heartbeat)
    return job.run


def create_training_context(
    job: Job, strategy: tf.distribute.Strategy, topology: Topology | None
) -> TrainingContext:
    """Initializes the weights and places them on devices. Writes no files."""
    run, options, config = job.run, job.options, job.run.train_config
    server_count = topology.server_count if topology else 0
    model = job.create_symbolic_model(job.compute_dtype)
    training_pipeline, validation_pipeline = job.create_pipelines(model)
    memory.validate_memory(job, server_count, local_worker_count=0)
    config = scaling.scale_config(config, training_pipeline.steps_per_epoch)
    if not server_count:  # Limit a micro-batch to the unscaled batch size.
        factor = math.ceil(config.batch_scale / strategy.num_replicas_in_sync)
        config = dataclasses.replace(config, accumulate=config.accumulate * factor)
    if job.jit_compile:
        shard_count = config.accumulate * strategy.num_replicas_in_sync
        shard_count *= config.batch_scale if server_count else 1
        training_pipeline = training_pipeline.with_buckets(shard_count)

    keras.utils.set_random_seed(config.seed)
    initial_model = run.create_model()
    if job.parent is not None:
        # A resumed run restores its checkpoint instead.
        if options.overwrite or not run.read_status().latest:
            warm_start.copy_weights(job.parent, initial_model, run.origin.answers)
        job.parent.restore_adapted_weights(initial_model, job.answer_vectors)
    elif initial_model.adapted_weights:
        initial_model.adapt(TrainingSample.from_dataset(job.dataset))
    wire_dtype = options.wire_dtype if server_count else model.compute_dtype
    initial_weights = initial_model.checkpointed_weights
    state = strategies.create_state(strategy, topology, initial_weights, config, wire_dtype)
    non_trainable_weights = [variable.numpy() for variable in initial_model.non_trainable_variables]
    step_functions = StepFunctions(model, non_trainable_weights, config, job.jit_compile)
    adapted_weights = {weight.path: weight.numpy() for weight in initial_model.adapted_weights}
    return TrainingContext(
        step_functions, state, training_pipeline, validation_pipeline, adapted_weights
    )


def _run_training_loop(
    job: Job, strategy_name: str, topology: Topology | None, heartbeat: Callable[[], None]
) -> None:
    strategy = strategies.create_strategy(strategy_name, topology, job.gpus_per_worker)
    context = create_training_context(job, strategy, topology)
    heartbeat()
    is_chief = topology is None or topology.is_chief
    if is_chief:
        run_directory.initialize_run_directory(job)
        path = files.join_path(job.run.directory, ADAPTED_WEIGHTS_NAME)
        files.write_arrays(path, context.adapted_weights)
    parameter_count = sum(shard.partition.size for shard in context.state.shards)
    dtype, pipeline = job.compute_dtype, context.training_pipeline
    events.report_status(
        f"Training {job.run.model} ({parameter_count:,} parameters, {dtype}) on "
        f"{pipeline.question_count:,} questions, {pipeline.steps_per_epoch:,} steps per epoch."
    )
    if topology or job.run.train_config.batch_scale > 1:
        events.report_status(scaling.describe_schedule(job.run.train_config, pipeline))
    with job.dataset.report_read_errors(), strategies.open_runner(strategy, job, context) as runner:
        heartbeat()
        TrainingLoop(job, context, runner, is_chief, heartbeat).run()
