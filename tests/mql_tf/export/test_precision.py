"""Tests the export of a run trained with `precision="bfloat16"`."""

import numpy as np
import pytest
import tensorflow as tf

from mql_tf.export.manifest import ExportManifest
from mql_tf.export.saved_model import export_model
from mql_tf.serving.arguments import Query
from mql_tf.serving.preprocessing import Preprocessor
from mql_tf.video.clip import TimeSpan
from tests import samples
from tests.servers import load_meta_graph
from trainers.evaluate import evaluate
from trainers.train import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset_directory(toy_sources, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export_precision")
    texts = [(toy_sources / "questions.csv").read_text()]
    vectors = samples.write_word_vectors(directory / "vectors.txt", texts)
    return samples.build_toy_dataset(
        toy_sources, directory / "data", word_vectors=vectors
    ).directory


def list_node_dtypes(node):
    """Returns the dtypes in all of a node's attributes: `T`, `dtype`, `DstT`, `Tin` and others."""
    return [dtype for value in node.attr.values() for dtype in (value.type, *value.list.type)]


def test_bfloat16_run_exports_float32(dataset_directory, toy_sources, c_loader, tmp_path, capsys):
    name = "mql"  # Its export also has the sentence encoder.
    settings = samples.TINY_SETTINGS[name] | samples.NO_REGULARIZATION | samples.SHORT_TRAINING
    settings |= {"precision": "bfloat16", "epochs": 2, "validate_every": 2}
    run = train(dataset_directory, name, tmp_path / "run", **settings)
    assert "bfloat16" in "".join(capsys.readouterr())
    assert run.read_status().best_entry["step"] > 0
    export_directory = export_model(run.directory, tmp_path / "export")

    graph = load_meta_graph(export_directory).graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert [node.name for node in nodes if tf.bfloat16 in list_node_dtypes(node)] == []
    assert any(node.op == "MatMul" and tf.float32 in list_node_dtypes(node) for node in nodes)

    predictions = evaluate(run.directory, dataset_directory).predictions
    assert predictions
    preprocessor = Preprocessor(ExportManifest.read(export_directory))
    for video in {prediction.video for prediction in predictions}:
        expected = [prediction for prediction in predictions if prediction.video == video]
        questions = [prediction.question for prediction in expected]
        features = preprocessor.video_loader.load_features(
            toy_sources / f"features/{video}.npy", TimeSpan()
        )
        request = preprocessor.create_inputs(
            preprocessor.parse_queries([Query(features, questions)])
        )
        response = c_loader.predict(export_directory, "serving_default", request)
        assert [top_answer for top_answer, *_ in response["answers"][0]] == [
            p.prediction for p in expected
        ]
        # bfloat16 has a relative rounding error of 2**-8, which this tolerance excludes.
        np.testing.assert_allclose(
            np.array(response["probabilities"])[0, :, 0], [p.probability for p in expected], 1e-4
        )
