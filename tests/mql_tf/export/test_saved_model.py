import dataclasses
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from mql_tf.config.features import FeatureConfig
from mql_tf.errors import MqlError
from mql_tf.export import versions
from mql_tf.export.manifest import ExportManifest
from mql_tf.features import extractor
from mql_tf.features.extractor import VideoFeatures
from mql_tf.io import files
from mql_tf.serving.ask import Answerer, Query
from mql_tf.serving.preprocessing import Preprocessor
from mql_tf.video.clip import TimeSpan
from tests.servers import load_meta_graph


def test_unseen_word_vectors(toy_sources, get_answerer):
    video = get_answerer("htreemn").watch(toy_sources / "features/v000.npy")
    questions = [f"what animal is {word}?" for word in ("galloping", "sprinting", "GALLOPING")]
    first_score, second_score, uppercase_score = (
        a[0].probability for a in get_answerer("htreemn").ask(video, questions)
    )
    assert abs(first_score - second_score) > 1e-5 > abs(first_score - uppercase_score)


def test_batched_videos(get_export, get_answerer, c_loader):
    frames = np.random.default_rng(0).random((2, 4, 12))
    questions = [["What is running?", "what color is it", "", "who"], ["", "Where is it?", "", ""]]
    request = {"frames": frames, "questions": questions}
    outputs = c_loader.predict(get_export("mql"), "serving_default", request)
    for index, (video, video_questions) in enumerate(zip(frames, questions, strict=True)):
        answers = iter(
            get_answerer("mql").ask(VideoFeatures(video), list(filter(None, video_questions)))
        )
        expected = [next(answers)[0].probability if question else 0 for question in video_questions]
        np.testing.assert_allclose(np.array(outputs["probabilities"])[index, :, 0], expected, 1e-4)
        assert [bool(top_answer) for top_answer, *_ in outputs["answers"][index]] == list(
            map(bool, video_questions)
        )


@pytest.mark.parametrize("model", ["htreemn", "mql"])
def test_warmup_requests(get_export, c_loader, model):
    path = f"{get_export(model)}/assets.extra/tf_serving_warmup_requests"
    logs = map(
        prediction_log_pb2.PredictionLog.FromString,
        tf.data.TFRecordDataset(path).as_numpy_iterator(),
    )
    signatures = set()
    for request in (log.predict_log.request for log in logs):
        inputs = {name: tf.make_ndarray(proto) for name, proto in request.inputs.items()}
        outputs = c_loader.predict(get_export(model), request.model_spec.signature_name, inputs)
        np.testing.assert_allclose(np.sum(outputs["probabilities"], -1), 1, 1e-4)
        signatures.add(request.model_spec.signature_name)
    assert signatures == {"serving_default", "choose"}


@pytest.mark.parametrize("model", ["htreemn", "mql"])
def test_export_is_portable(get_export, model):
    graph = load_meta_graph(get_export(model)).graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    assert not [n for n in nodes if "GPU" in n.device or n.op.startswith(("Cudnn", "_Mkl", "Xla"))]
    assert not [n for n in nodes if n.attr["T"].type == tf.bfloat16 or n.attr["_XlaMustCompile"].b]


def test_unseen_choices(toy_sources, get_answerer):
    tree_answerer = get_answerer("htreemn")
    for video, animal in (("v000", "puppy"), ("v001", "kitten"), ("v002", "pony")):
        features = tree_answerer.watch(toy_sources / f"features/{video}.npy")
        choices = [["Kitten", "pony", "puppy", "xyzzy"], ["street", "red"]]
        first_answers, second_answers = tree_answerer.ask(
            features, ["What animal is running?", "Where is he?"], choices=choices
        )
        assert (first_answers[0].answer, len(first_answers), len(second_answers)) == (animal, 4, 2)
        assert sum(answer.probability for answer in first_answers) == pytest.approx(1)
    with pytest.raises(MqlError, match="from 2 to 100 different choices"):
        tree_answerer.ask(features, ["who?"], choices=[["dog", "DOG"]])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("parents", [[[2, 2, 2]]], "must be a tree"),
        ("parents", [[[1, 0, -1]]], "must be a tree"),
        ("parents", [[[2, 9, -1]]], "must be a tree"),
        ("visual", [[[1]]], "one mask value for each token"),
        ("questions", [["?"]], "from 1 to 128 tokens"),
        ("frames", np.full((1, 4, 12), np.nan, np.float32), "must be finite"),
        ("frames", np.ones((2, 4, 12), np.float32), "leading dimensions"),
        ("frames", np.ones((1, 8, 6), np.float32), "not compatible with expected shape"),
        ("frames", np.ones((1, 5, 12), np.float32), "not compatible with expected shape"),
        ("questions", ["who runs"], "not compatible with expected shape"),
        ("questions", [[""]], "contains no question"),
    ],
)
def test_malformed_request(get_export, c_loader, name, value, message):
    request = {"frames": np.ones((1, 4, 12)), "questions": [["who runs"]]}
    request |= {"parents": [[[2, 2, -1]]], "visual": [[[0, 1]]]}
    assert c_loader.predict(get_export("htreemn"), "serving_default", request)["answers"][0][0][0]
    with pytest.raises(ValueError, match=message):
        c_loader.predict(get_export("htreemn"), "serving_default", request | {name: value})


def test_invalid_questions_and_videos(toy_sources, get_answerer, tmp_path):
    tree_answerer = get_answerer("htreemn")
    video = tree_answerer.watch(toy_sources / "features/v000.npy")
    with pytest.raises(MqlError, match="Question 2 .*no words"):
        tree_answerer.ask(video, ["who?", " ? "])
    np.save(tmp_path / "wide.npy", np.ones((4, 13)))
    with pytest.raises(MqlError, match="has feature dimension 13"):
        tree_answerer.watch(tmp_path / "wide.npy")
    (tmp_path / "clip.mp4").touch()
    with pytest.raises(MqlError, match="external backbone"):
        tree_answerer.watch(tmp_path / "clip.mp4")


@pytest.mark.parametrize("storage", ["", "ram://"])
def test_atomic_version_publishing(tmp_path, storage):
    directory = f"{storage}{tmp_path}"
    names = ["assets.extra/mql.json", "saved_model.pb", "variables/v"]
    for name in ("7/variables/v", ".7.0123abcd.partial/saved_model.pb"):
        files.write_text(f"{directory}/{name}", "left by a killed export")
    with pytest.raises(MqlError, match="contains no finished export"):
        Answerer(directory)
    with versions.publish_version(versions.get_next_version(directory)) as staging_directory:
        for name in names:
            files.write_text(f"{staging_directory}/{name}", name)
        assert [name for name in files.list_directory(directory) if name.isdigit()] == ["7"]
    assert (files.list_visible_entries(directory), versions.find_newest_version(directory)) == (
        ["7", "8"],
        f"{directory}/8",
    )
    assert [files.read_text(f"{directory}/8/{name}") for name in names] == names


def test_explain_tree_and_companions(toy_sources, get_answerer):
    video = get_answerer("mql").watch(toy_sources / "features/v000.npy")
    (explanation,) = get_answerer("htreemn").explain(
        video, ["is the dog running"], ["(S (X (V is) (D the)) (Y (N dog) (V running)))"]
    )
    np.testing.assert_allclose(explanation.frames.sum(1), [0, 0, 1, 1, 0, 1, 1], atol=1e-5)
    questions = ["What color is the ball?", "Who is running?", "What color is the toy?"]
    explanation = get_answerer("mql").explain(video, questions)[0]
    texts, weights = zip(*explanation.companions, strict=True)
    assert texts == (questions[2], questions[1]) and 0 < sum(weights) + explanation.frames.sum() < 1


def test_lazy_export_is_loaded_once(toy_sources, get_export, get_answerer, monkeypatch):
    eager_answerer, load = get_answerer("htreemn"), mock.Mock(wraps=tf.saved_model.load)
    monkeypatch.setattr(tf.saved_model, "load", load)
    answerer = Answerer(get_export("htreemn"), lazy=True)
    video = answerer.watch(toy_sources / "features/v000.npy")
    assert load.call_count == 0
    answerer.load_model()
    assert load.call_count == 1
    assert answerer.ask(video, ["Where is he?"]) == eager_answerer.ask(video, ["Where is he?"])
    assert load.call_count == 1


def test_reextraction_on_feature_change(get_export, tmp_path, monkeypatch):
    def create_preprocessor(frame_count):
        manifest = ExportManifest.read(get_export("htreemn"))
        features = extractor.get_provenance(FeatureConfig(frames=frame_count))
        shape = dataclasses.replace(manifest.origin.shape, frames=frame_count, feature_width=1)
        origin = dataclasses.replace(manifest.origin, features=features, shape=shape)
        return Preprocessor(dataclasses.replace(manifest, origin=origin))

    def extract_frame_indices(self, clip):
        return VideoFeatures(np.arange(self.settings.frames)[:, None])

    monkeypatch.setattr(extractor.FeatureExtractor, "extract_clip", extract_frame_indices)
    (tmp_path / "a.mp4").touch()
    np.save(tmp_path / "a.npy", np.ones((2, 1)))
    old_preprocessor, new_preprocessor = create_preprocessor(2), create_preprocessor(3)

    def create_inputs(name):
        video = old_preprocessor.video_loader.load_features(tmp_path / name, TimeSpan())
        return new_preprocessor.create_inputs(
            new_preprocessor.parse_queries([Query(video, ["who?"])])
        )

    assert create_inputs("a.mp4")["frames"].ravel().tolist() == [0, 1, 2]
    with pytest.raises(MqlError, match="now takes different features"):
        create_inputs("a.npy")


@pytest.mark.parametrize("choices", [(), [["puppy", "kitten"]]])
def test_explained_answers_match_ask(toy_sources, get_answerer, monkeypatch, choices):
    client, questions = get_answerer("htreemn"), ["What animal is running?", "Where is he?"]
    video = client.watch(toy_sources / "features/v000.npy")
    expected = client.ask(video, questions, 2, choices=choices)
    call_signature = mock.Mock(wraps=client._backend.call_signature)
    monkeypatch.setattr(client._backend, "call_signature", call_signature)
    [answers] = client.ask_batch([Query(video, questions, (), choices)], 2, explain=True)
    assert answers == expected
    assert [row.explanation.question for row in answers] == questions
    signatures = [call.args[0] for call in call_signature.call_args_list]
    assert signatures == ["lookup", "explain", *(["choose"] if choices else [])]
