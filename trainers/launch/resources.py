"""The resources that a job file requests. Imports no TensorFlow, so that `--help` is fast."""

import dataclasses
import re

from mql_tf.config.fields import define_field, validate_fields
from mql_tf.errors import MqlError


@dataclasses.dataclass(frozen=True)
class Resources:
    name: str = define_field("mql", "The job's name.")
    cores: int = define_field(15, "CPU cores per task. The MQL paper uses 15.", 1)
    memory_gb: int = define_field(32, "Memory per task, in GB; mql plan estimates it.", 1)
    gpus: int = define_field(0, "GPUs per worker. Parameter servers and their chief get none.", 0)
    time_limit_minutes: int = define_field(
        0, "The job's wall-clock limit; by default, the scheduler's.", 0
    )
    image: str = define_field("", "For Kubernetes: an image built from the Dockerfile.")
    volume_claim: str = define_field(
        "", "For Kubernetes: a ReadWriteMany claim to mount at /shared."
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        # Pods are named <name>-worker-<index>, and a DNS label has at most 63 characters.
        if not re.fullmatch(r"[a-z]([a-z0-9-]{0,46}[a-z0-9])?", self.name):
            raise MqlError(
                f"--name {self.name!r} must be at most 48 lower-case letters, digits and inner "
                "dashes, starting with a letter."
            )
