"""Video question answering: preprocessing, models, export and inference.

Import this package before TensorFlow, which reads these environment variables once, at import.
"""

import importlib
import os
import platform
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# On gs://, opening a file and reading from it downloads a whole block, 64 MiB by default, and the
# input pipeline opens a file per record. A read larger than the block is still one request.
os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "1")
if platform.machine() in ("x86_64", "AMD64"):
    # TensorFlow disables oneDNN on older CPUs, and with it the pooling allocator, without which
    # every large tensor allocation causes page faults.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

__all__ = [
    *("create_model", "load_model", "load_dataset", "export_model"),
    *("VideoQaModel", "MultiQuestionModel", "EncoderOutput", "Inputs", "Targets"),
    *("ModelConfig", "MultiQuestionConfig", "RegionConfig"),
]

if TYPE_CHECKING:
    from mql_tf.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Imports the API, and with it TensorFlow, on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("mql_tf.api"), name)
