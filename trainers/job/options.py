"""Runtime options of a training job. Imports no TensorFlow, so that `--help` is fast."""

import dataclasses

from mql_tf.config.fields import define_field, validate_fields

_PRECISIONS = ("auto", "float32", "bfloat16")


@dataclasses.dataclass(frozen=True)
class RuntimeOptions:
    preset: str = define_field(
        "default",
        "Hyperparameter preset: the tuned values, or the paper's.",
        choices=("default", "paper"),
    )
    precision: str = define_field(
        "auto",
        "Compute dtype; auto selects bfloat16 if the hardware supports it.",
        choices=_PRECISIONS,
    )
    jit_compile: str = define_field(
        "auto",
        "Compile the training step with XLA; auto compiles on a GPU and not on a CPU.",
        choices=("auto", "true", "false"),
    )
    strategy: str = define_field(
        "auto",
        "Distribution strategy; auto uses the environment's cluster if any, else every local GPU.",
        choices=("auto", "single", "mirrored", "multi_worker", "parameter_server"),
    )
    ps: int = define_field(0, "Under Slurm, the number of tasks that are parameter servers.", 0)
    min_workers: int = define_field(
        1, "With parameter servers, the number of workers that must be up for training to start.", 1
    )
    server_buffer_gb: float = define_field(
        4.0, "Limit on gradients in transit to one parameter server, and so on active workers.", 0
    )
    wire: str = define_field(
        "auto",
        "Dtype of parameter server traffic; auto is bfloat16 unless --precision is float32.",
        choices=_PRECISIONS,
    )
    wait_seconds: float = define_field(
        600.0, "Cluster timeout in seconds, for task startup and for training progress.", 1, 10**8
    )
    checkpoint_seconds: float = define_field(
        120.0, "Maximum checkpoint interval in seconds. Each validation also writes one.", 0
    )
    init_from: str = define_field(
        "", "Run directory to fine-tune from. Its answer vocabulary may differ."
    )
    overwrite: bool = define_field(
        False, "Replace the run in --out, once the new one has finished."
    )

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def wire_dtype(self) -> str:
        if self.wire != "auto":
            return self.wire
        return "float32" if self.precision == "float32" else "bfloat16"
