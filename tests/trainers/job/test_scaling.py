import dataclasses
import types

import pytest

from mql_tf.config.hyperparameters import TrainConfig
from mql_tf.runs.run import RunStatus
from tests.fast_model import MeanPooling
from trainers.job import run_directory, scaling
from trainers.job.arguments import TrainArguments
from trainers.job.job import Job
from trainers.train import run_training


@pytest.mark.parametrize(
    ("steps_per_epoch", "accumulation_count", "replica_count", "expected"),
    [
        (50, 1, 36, 1),
        (50, 1, 37, 2),
        (50, 2, 36, 2),
        (50, 1, 2000, 4),  # At least 12 steps per epoch remain.
        (4, 1, 2000, 1),
        (40_000, 1, 2000, 56),
    ],
)
def test_choose_batch_scale(steps_per_epoch, accumulation_count, replica_count, expected):
    pipeline = types.SimpleNamespace(videos_per_batch=36, steps_per_epoch=steps_per_epoch)
    assert scaling.choose_batch_scale(pipeline, accumulation_count, replica_count) == expected


def test_each_gpu_gets_a_video(toy_dataset):
    settings = {"batch_size": 2, "questions_per_video": 1}
    arguments = TrainArguments(toy_dataset.directory, "simple", "unused", settings, 2, 3)
    assert Job.create(arguments).run.train_config.batch_scale == 3


@pytest.mark.parametrize(
    ("scale", "steps_per_epoch", "expected"),
    [(1, 50, (0.004, 0, 0.3, 0.99, 3)), (4, 13, (0.008, 13, 0.6, 0.99**4, 6))]
    + [(36, 9000, (0.012, 500, 3.6, 0.99**36, 9))],
)
def test_scale_config(scale, steps_per_epoch, expected):
    settings = {"learning_rate": 0.004, "weight_decay": 0.3, "averaging": 0.99, "patience": 3}
    config = scaling.scale_config(TrainConfig(batch_scale=scale, **settings), steps_per_epoch)
    names = "learning_rate", "warmup_steps", "weight_decay", "averaging", "patience"
    assert [getattr(config, name) for name in names] == pytest.approx(expected)


def test_resumed_run_keeps_its_batch_scale(toy_dataset, tmp_path, monkeypatch):
    settings = {"width": 8, "batch_size": 2, "questions_per_video": 1}
    settings |= {"learning_rate": 0.0, "patience": 1, "epochs": 99}

    def create_arguments(worker_count):
        return TrainArguments(toy_dataset.directory, MeanPooling, tmp_path, settings, worker_count)

    monkeypatch.setattr(scaling, "_MIN_SCALED_STEPS", 80)
    run = run_training(create_arguments(8))
    status = run.read_status()
    # 174 questions make 22 batches of 8. Early stopping would end this run at step 66.
    assert (run.train_config.batch_scale, status.step) == (4, 88)
    assert run_directory.find_finished_run(create_arguments(1)) == run
    assert not run_directory.find_finished_run(create_arguments(1).replace_settings(width=16))
    run.write_status(RunStatus(step=88, latest="step-88"))
    assert Job.create(create_arguments(1)).run.train_config.batch_scale == 4


def test_overwrite_resumes_on_a_smaller_cluster(toy_dataset, tmp_path):
    settings = {"batch_size": 2, "questions_per_video": 1, "overwrite": True, "preset": "paper"}
    arguments = TrainArguments(toy_dataset.directory, "simple", tmp_path, settings, 8)
    run = Job.create(arguments).run
    run.write_manifest()
    run.write_status(RunStatus(finished=True))
    assert run_directory.find_finished_run(
        TrainArguments(toy_dataset.directory, "simple", tmp_path)
    )
    for worker_count, expected_step in [(8, 0), (2, 5)]:
        arguments = dataclasses.replace(arguments, worker_count=worker_count)
        with pytest.raises(KeyboardInterrupt), run_directory.open_job(arguments) as job:
            assert job.run.train_config.batch_scale == 4
            assert job.run.read_status().step == expected_step
            job.run.write_manifest()
            job.run.write_status(RunStatus(step=5, latest="step-5"))
            raise KeyboardInterrupt
