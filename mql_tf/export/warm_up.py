"""Warmup requests, which TF Serving runs on load to reduce first-request latency."""

import numpy as np
import tensorflow as tf

from mql_tf.export import manifest, request_encoding
from mql_tf.export.manifest import ExportManifest
from mql_tf.io import files

WARMUP_PATH = ("assets.extra", "tf_serving_warmup_requests")
WARMUP_QUESTIONS = ("who is running", "where is he", "what is that")
_PER_QUESTION_INPUTS: dict[str, list] = {
    "parents": [4, 3, 3, 4, -1],
    "visual": [0, 0, 1],
    "choices": ["a man", "outside"],
}
# The axes between the question's and the last: choices, or tokens.
_INNER_SHAPES = {
    "choice_embeddings": [len(_PER_QUESTION_INPUTS["choices"])],
    "word_states": [len(_PER_QUESTION_INPUTS["visual"])],
    "answer_states": [],
}


def write_warmup_requests(version_directory: str, export_manifest: ExportManifest) -> None:
    from tensorflow_serving.apis import prediction_log_pb2

    input_specs = export_manifest.get_input_specs()
    requests = [
        (manifest.ANSWER_SIGNATURE, input_specs, count) for count in (1, len(WARMUP_QUESTIONS))
    ]
    if choice_specs := export_manifest.get_choice_specs():
        requests.append((manifest.CHOOSE_SIGNATURE, input_specs | choice_specs, 1))
    with tf.io.TFRecordWriter(files.join_path(version_directory, *WARMUP_PATH)) as writer:
        for signature, specs, question_count in requests:
            inputs = create_warmup_inputs(specs, question_count)
            log = prediction_log_pb2.PredictionLog()
            request = request_encoding.encode_grpc_request(signature, inputs)
            log.predict_log.request.CopyFrom(request)
            writer.write(log.SerializeToString())


def create_warmup_inputs(
    specs: dict[str, tf.TensorSpec], question_count: int
) -> request_encoding.Arrays:
    return {name: _create_input(spec, question_count) for name, spec in specs.items()}


def _create_input(spec: tf.TensorSpec, question_count: int) -> np.ndarray:
    dtype = spec.dtype.as_numpy_dtype
    if spec.name == "questions":
        return np.array([WARMUP_QUESTIONS[:question_count]], dtype)
    if spec.name in _PER_QUESTION_INPUTS:
        return np.array([[_PER_QUESTION_INPUTS[spec.name]] * question_count], dtype)
    if spec.name in _INNER_SHAPES:
        return np.zeros([1, question_count, *_INNER_SHAPES[spec.name], spec.shape[-1]], dtype)
    return np.ones([1, *spec.shape[1:]], dtype)
