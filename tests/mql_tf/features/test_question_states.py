"""Tests BLIP-VQA's question encoder and answer embeddings at their edge cases."""

import numpy as np
import pytest

from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError
from mql_tf.features import question_states
from mql_tf.features.question_states import QuestionEncoder
from mql_tf.pretrained import blip
from mql_tf.pretrained.blip_answers import BlipAnswerEmbedder
from mql_tf.text.tokenizer import tokenize_texts
from tests.references.make_pretrained import OUTPUTS, STATE_QUESTION, create_test_images


@pytest.mark.slow
def test_bfloat16_states_match_transformers(monkeypatch):
    encoder = QuestionEncoder("bfloat16")
    patches = blip.BlipVision("bfloat16").compute_patches(create_test_images(384)[1:])
    # The first question exceeds the 512 positions. The second has a token without wordpieces.
    questions = [("zqxjzqxj",) * 128, ("who", "\u0301"), *tokenize_texts([STATE_QUESTION])]
    monkeypatch.setattr(question_states, "_WORDPIECES_PER_BATCH", 512)
    results = encoder.encode_questions(encoder.encode_video(patches.numpy()), questions)
    assert [states.words.shape for states in results] == [(128, 768), (2, 768), (5, 768)]
    assert all(np.isfinite(states.words).all() for states in results)
    assert not results[1].words[1].any()
    expected = np.load(OUTPUTS)["blip_states"][1:5, 0].astype(np.float32)
    assert np.linalg.norm(results[2].words[:4] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.slow
def test_answer_embeddings_average_the_forms_of_the_words():
    kernel, vocabulary = blip.load_output_weights("float32")[0].numpy(), blip.read_vocabulary()
    forms_by_answer = {
        "talk": (["talk"], ["talking"]),
        "sit": (["sit"], ["sitting"]),
        "dance": (["dance"], ["dancing"]),
        "lie": (["lie"], ["lying"]),
        "a puppy": (["puppy"], ["puppy"]),
        "play the spongebob game": (["play", "sponge", "game"], ["playing", "sponge", "gaming"]),
        "a": (["a"], ["a"]),
        "?": (["?"], ["?"]),
    }
    expected = [
        np.hstack([kernel[list(map(vocabulary.index, words))].mean(0) for words in forms])
        for forms in forms_by_answer.values()
    ]
    np.testing.assert_array_equal(BlipAnswerEmbedder().embed_texts([*forms_by_answer]), expected)


def test_frame_count_depends_on_the_backbone():
    assert [FeatureConfig(backbone=name).frames for name in ("vgg16", "blip")] == [16, 4]
    with pytest.raises(MqlError, match="--frames must be at most 16 for blip, not 17"):
        FeatureConfig(frames=17, backbone="blip")
