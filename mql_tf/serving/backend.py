"""The interface for calling an export's signatures, and its in-process implementation."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_text  # noqa: F401  (Registers the ops that exports use.)
from tensorflow.python.eager import context

from mql_tf.errors import MqlError
from mql_tf.export import manifest
from mql_tf.export.request_encoding import Arrays


class ServerError(MqlError):
    """TF Serving is unreachable, or did not process a request."""


class VersionUnavailableError(ServerError):
    """The requested model version is not loaded on the server."""


class Backend(Protocol):
    def call_signature(self, signature: str, inputs: Arrays) -> Arrays: ...

    def update_version(self) -> int:
        """Selects the model version for subsequent calls, and returns its number."""


class LocalBackend:
    """Runs an export in this process. With `lazy`, the first call loads it, unoptimized."""

    def __init__(self, directory: str, lazy: bool = False) -> None:
        self.load_saved_model = functools.cache(functools.partial(_load_saved_model, directory))
        self._enter_call_scope: Callable[[], Any] = (
            _disable_grappler if lazy else contextlib.nullcontext
        )
        if not lazy:
            self.load_saved_model()

    def update_version(self) -> int:
        return 0

    def call_signature(self, signature: str, inputs: Arrays) -> Arrays:
        saved_model = self.load_saved_model()
        tensors = {name: tf.constant(array) for name, array in inputs.items()}
        # Formats 1 and 2 have the lookup table but not its signature.
        if signature == manifest.LOOKUP_SIGNATURE:
            table = saved_model._word_rows.resource_handle
            rows = tf.raw_ops.LookupTableFindV2(
                table_handle=table, keys=tensors["tokens"], default_value=0
            )
            return {"rows": rows.numpy()}
        with self._enter_call_scope():
            outputs = saved_model.signatures[signature](**tensors)
        return {name: decode_strings(tensor.numpy()) for name, tensor in outputs.items()}


def _load_saved_model(directory: str) -> Any:
    # Inference needs no gradients, so TensorFlow's warning about them is irrelevant.
    logging.getLogger("absl").addFilter(_filter_gradient_warning)
    try:
        return tf.saved_model.load(directory)
    except (OSError, tf.errors.OpError) as error:
        raise MqlError(f"The export {directory} cannot be loaded: {error}") from None


@contextlib.contextmanager
def _disable_grappler() -> Iterator[None]:
    """Skips graph optimization, which takes 1 to 2 s per signature and saves milliseconds per call.

    This option is per thread. `tf.config.optimizer` would also apply to a concurrent backbone.
    """
    eager_context = context.context()
    original_options, config = eager_context.function_call_options, eager_context.config
    config.allow_soft_placement = True
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    eager_context.function_call_options = context.FunctionCallOptions(config_proto=config)
    try:
        yield
    finally:
        eager_context.function_call_options = original_options


def decode_strings(array: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(bytes.decode, 1, 1)(array)) if array.dtype == object else array


def _filter_gradient_warning(record: logging.LogRecord) -> bool:
    return "unsaved custom gradients" not in str(record.msg)
