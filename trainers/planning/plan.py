"""Builds and formats the capacity forecast for training a model on a cluster."""

import dataclasses
import os

from mql_tf.errors import MqlError
from trainers.job import memory, partitioning, scaling
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job
from trainers.launch.cluster_size import ClusterSize
from trainers.planning import capacity, timing
from trainers.planning.capacity import Forecast, Hardware, Workload


@dataclasses.dataclass(frozen=True)
class Plan:
    size: ClusterSize
    hardware: Hardware
    workload: Workload
    memory: memory.MemoryEstimate
    schedule: str  # The global batch and its learning rate schedule.
    as_asked: Forecast
    recommended: Forecast


def create_plan(size: ClusterSize, hardware: Hardware, arguments: TrainArguments) -> Plan:
    """Returns the forecast for training with `arguments` on the cluster. Writes no files."""
    arguments = arguments.replace_settings(overwrite=True)
    job = Job.create(dataclasses.replace(arguments, worker_count=size.workers))
    config, estimate = job.run.train_config, memory.estimate_memory(job, size.servers)
    model = job.create_symbolic_model()
    pipeline = job.create_pipelines(model)[0]
    single_batch_job = Job.create(arguments.replace_settings(accumulate=1, batch_scale=1))
    videos_per_batch = single_batch_job.create_pipelines(model)[0].videos_per_batch
    speedup = hardware.estimate_speedup(os.cpu_count() or 1)
    if batch_seconds := hardware.batch_seconds:
        video_seconds = batch_seconds / videos_per_batch
    elif estimate.stepping > memory.get_memory_limit():
        raise MqlError(
            f"Timing one batch needs about {estimate.stepping / 1e9:,.1f} GB, more than this "
            "machine has. Run this on a worker's machine, or pass --batch_seconds."
        )
    else:
        durations = timing.measure_gradient_seconds(single_batch_job)
        batch_seconds, video_seconds = (seconds / speedup for seconds in durations)
    add_seconds, update_seconds = (s / speedup for s in timing.measure_server_seconds(job))
    shapes = list(model.checkpoint_shapes.values())
    max_load = max(partitioning.compute_server_loads(shapes, max(size.servers, 1)))
    wire_bytes = memory.BYTES_BY_DTYPE[job.options.wire_dtype if size.servers else "float32"]
    gradient_limit = memory.get_max_gradient_count(job.options, max_load)
    workload = Workload(
        weights=estimate.weights,
        fullest_server=max_load,
        wire_bytes=wire_bytes,
        batch_seconds=batch_seconds,
        single_video_seconds=video_seconds,
        add_seconds_per_weight=add_seconds,
        update_seconds_per_weight=update_seconds,
        videos_per_batch=videos_per_batch,
        videos_per_update=pipeline.videos_per_batch,
        questions_per_update=pipeline.question_count / pipeline.steps_per_epoch,
        batch_scale=config.batch_scale,
        accumulate=config.accumulate,
        max_gradient_count=gradient_limit if size.servers else size.workers,
    )
    schedule = scaling.describe_schedule(config, pipeline)
    requested_forecast = capacity.compute_forecast(workload, size, hardware)
    recommendation = capacity.find_useful_workers(workload, size, hardware)
    return Plan(size, hardware, workload, estimate, schedule, requested_forecast, recommendation)


def format_plan(plan: Plan) -> str:
    size, hardware, workload, estimate = plan.size, plan.hardware, plan.workload, plan.memory
    row_templates = {
        "workers per update": "{0.workers:,}",
        "seconds per update": "{0.seconds_per_update:,.3g}",
        "questions per second": "{0.questions_per_second:,.0f}",
        "limited by": "{0.limit}",
    }
    rule = "Workers split each global batch and all-reduce their gradients; all are required."
    memory_text = f"worker {estimate.alone / 1e9:.1f} GB"
    if size.servers:
        row_templates["Gbit/s per server (one-way)"] = "{0.server_gigabits:.2f}"
        rule = "Workers split each global batch; servers sum the gradients and apply one update."
        memory_text = ", ".join(
            f"{job} {getattr(estimate, job) / 1e9:.1f} GB" for job in ("server", "worker", "chief")
        )
    lines = [
        f"A prediction for {size.servers:,} parameter servers and {size.workers:,} workers, with "
        f"{hardware.cores} cores and {hardware.gigabits:g} Gbit/s each.",
        rule,
        plan.schedule,
        f"{workload.weights:,} parameters; "
        f"each gradient transfers {workload.bytes_per_step / 1e6:,.1f} MB; "
        f"a worker's batch takes {workload.batch_seconds:.3g} s.",
        f"Memory: {memory_text}.",
        "",
        f"{'':<28}{'requested':<32}recommended",
        *(
            f"{label:<28}{template.format(plan.as_asked):<32}{template.format(plan.recommended)}"
            for label, template in row_templates.items()
        ),
        "",
        f"Useful workers: {plan.recommended.workers:,}. For this global batch, pass --workers "
        f"{plan.recommended.workers} and --batch_scale {workload.batch_scale}.",
    ]
    if workload.max_worker_count < size.workers:
        cause = "The global batch has videos"
        if workload.max_worker_count == workload.max_gradient_count:
            cause = "With this --ps and --server_buffer_gb, the servers have buffers"
        lines.append(f"{cause} for only {workload.max_worker_count:,} workers.")
    return "\n".join(lines)
