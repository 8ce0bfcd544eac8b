"""Backward compatibility with the artifacts of release 0.1.0 (commit f76d66e)."""

import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.export.saved_model import export_model
from mql_tf.runs.run import Run
from mql_tf.serving.ask import Answerer
from tests import samples
from tests.released.datasets import assert_readable_without_writes
from trainers.evaluate import evaluate
from trainers.train import train

pytestmark = pytest.mark.slow
ARCHIVE = "format-1.tar.xz"


@pytest.mark.parametrize("model", ["htreemn", "mql"])
def test_predictions_are_unchanged(stored_answers, model):
    *_, answers, probabilities = zip(*stored_answers[model], strict=True)
    predictions = evaluate(model, "data", "train").predictions
    assert tuple(p.prediction for p in predictions) == answers
    np.testing.assert_allclose([p.probability for p in predictions], probabilities, rtol=1e-3)


def test_old_and_new_exports(stored_answers):
    video, question, answer, probability = stored_answers["htreemn"][0]
    old_answerer, new_answerer = Answerer("export"), Answerer(export_model("htreemn", "export"))
    features = old_answerer.watch(f"features/{video}.npy")
    for answerer in (old_answerer, new_answerer):
        ((top_answer,),) = answerer.ask(features, [question], top=1)
        assert top_answer.answer == answer
        assert top_answer.probability == pytest.approx(probability, rel=1e-3)
    with pytest.raises(MqlError, match="too old to explain.* Run `mql export`"):
        old_answerer.explain(features, [question])
    assert new_answerer.explain(features, [question])[0].frames.any()


def test_resume_uses_original_preset():
    original_run = Run.open("unfinished")
    step = original_run.read_status().step
    run = train(
        "data", "htreemn", "unfinished", **samples.TINY_SETTINGS["htreemn"], max_steps=step + 1
    )
    assert (run.model_config, run.read_status().step) == (original_run.model_config, step + 1)


def test_fine_tuning_inherits_architecture():
    config = samples.create_job(
        "data", "mql", "tuned", init_from="mql", dropout=0.25
    ).run.model_config
    assert (config.width, config.heads, config.components, config.dropout) == (16, 2, 0, 0.25)


def test_dataset_is_read_without_writes():
    assert_readable_without_writes("data")
