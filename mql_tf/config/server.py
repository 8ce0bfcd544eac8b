"""The settings and limits of `mql serve`."""

import dataclasses

from mql_tf.config.fields import define_field, validate_fields

TOKEN_VARIABLE = "MQL_TOKEN"
MAX_QUESTIONS_PER_REQUEST, MAX_LOCATED_QUESTIONS_PER_REQUEST = 256, 8
MAX_DISTINCT_CHOICES_PER_REQUEST = 256
MAX_WINDOWS_PER_REQUEST = 720
MAX_FIELD_BYTES = 2**16
MAX_CONCURRENT_UPLOADS = 16
MAX_PENDING_EXTRACTIONS = 32
BODY_TIMEOUT_SECONDS = 30  # Between two blocks of a request's body.


@dataclasses.dataclass(frozen=True)
class ServerConfig:
    host: str = define_field(
        "127.0.0.1", f"Address to bind. Any but loopback needs ${TOKEN_VARIABLE} or --token_file."
    )
    port: int = define_field(8000, "Port to bind; 0 selects a free one.", 0, 65535)
    token_file: str = define_field("", "File with the bearer token that requests must send.")
    allowed_hosts: str = define_field(
        "", "Comma-separated DNS names under which clients reach the server, besides its own."
    )
    max_upload_mb: float = define_field(512.0, "Maximum size of a request, in MiB.", 0.001, 2**20)
    max_duration: float = define_field(3600.0, "Maximum duration of a video, in seconds.", 0.1, 1e7)
    max_queue: int = define_field(64, "Maximum number of requests in progress.", 1)
    cache_mb: float = define_field(512.0, "Memory for cached features, in MiB.", 0, 2**30)
    storage_mb: float = define_field(4096.0, "Disk space for uploaded videos, in MiB.", 0, 2**30)
    poll_seconds: float = define_field(2.0, "Interval between checks for a new version.", 0.01, 1e7)

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def max_upload_bytes(self) -> int:
        return round(self.max_upload_mb * 2**20)
