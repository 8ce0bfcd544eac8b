"""Tests `ask --server` over loopback, against a fake server and TF Serving if installed."""

import contextlib
import io
import json
import pathlib
import re
import shutil
import socket
import subprocess
import time
import types

import numpy as np
import pytest

from mql_tf.errors import MqlError
from mql_tf.features.extractor import VideoFeatures
from mql_tf.serving.ask import Answerer
from tests import samples
from tests.processes import wait_until
from tests.servers import FakeServer
from trainers.cli import ask

QUESTIONS = ["What animal is running?", "Où est le café?", "What color is the ball?"]
ADDRESSES = {"rest": "http://127.0.0.1:{0}/v1/models/mql", "grpc": "grpc://127.0.0.1:{1}/mql"}
SERVING_DOC = pathlib.Path(__file__).parents[3] / "docs/serving.md"
VIDEO = VideoFeatures(np.random.default_rng(0).random((4, 12)).astype(np.float16))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def server(c_loader, get_export):
    fake_server = FakeServer(c_loader, "mql", {1: get_export("htreemn")})
    with fake_server.listen_on_loopback() as fake_server.ports:
        yield fake_server


@pytest.fixture(params=["fake", "tensorflow_model_server"])
def ports(request, get_export):
    if request.param == "fake":
        yield request.getfixturevalue("server").ports
        return
    if not shutil.which(request.param):
        pytest.skip("TF Serving is not on the PATH")
    ports = (find_free_port(), find_free_port())
    base_path = pathlib.Path(get_export("htreemn")).parent
    flags = {
        "rest_api_port": ports[0],
        "port": ports[1],
        "model_name": "mql",
        "model_base_path": base_path,
    }

    def is_ready():
        with contextlib.suppress(MqlError):
            return Answerer(server=ADDRESSES["rest"].format(*ports))

    with subprocess.Popen([request.param, *samples.format_flags(flags)]) as process:
        try:
            wait_until(is_ready)
            yield ports
        finally:
            process.kill()


@pytest.mark.parametrize("protocol", ADDRESSES)
def test_remote_matches_local(ports, get_answerer, protocol):
    remote_answerer = Answerer(server=ADDRESSES[protocol].format(*ports))
    local_answerer = get_answerer("htreemn")
    for choices in ((), [["crème brûlée", "puppy"]]):
        actual, expected = (
            sum(a.ask(VIDEO, QUESTIONS, choices=choices), [])
            for a in (remote_answerer, local_answerer)
        )
        assert [a.answer for a in actual] == [a.answer for a in expected]
        np.testing.assert_allclose(
            *([a.probability for a in x] for x in (actual, expected)), atol=1e-4
        )
    weights = (a.explain(VIDEO, QUESTIONS)[0].frames for a in (remote_answerer, local_answerer))
    np.testing.assert_allclose(*weights, atol=1e-4)
    with pytest.raises(MqlError, match="(?s)rejected the request: .*not compatible"):
        remote_answerer.ask(VideoFeatures(VIDEO.frames[:3]), QUESTIONS)


def test_documented_curl_requests(ports, toy_sources, tmp_path):
    video, address = toy_sources / "features/v001.npy", ADDRESSES["rest"].format(*ports)
    ask.run_command(
        QUESTIONS[:1], str(video), 1, server=address, request=str(tmp_path / "request.json")
    )
    lines = re.findall("^curl .*", SERVING_DOC.read_text(), re.MULTILINE)
    commands = (line.replace("localhost:8501", f"127.0.0.1:{ports[0]}") for line in lines)
    description, prediction = (
        json.loads(subprocess.check_output(command, shell=True, cwd=tmp_path))["outputs"]
        for command in commands
    )
    assert (description["model"], prediction["answers"][0][0][0]) == (["htreemn"], "cat")


@pytest.mark.parametrize("protocol", ADDRESSES)
def test_version_tracking_and_pinning(server, get_export, get_answerer, protocol):
    address = ADDRESSES[protocol].format(*server.ports)
    unpinned_client = Answerer(server=address)
    pinned_client = Answerer(server=f"{address}/versions/1")

    def assert_matches_model(client, model):
        actual, expected = (a.ask(VIDEO, QUESTIONS)[0][0] for a in (client, get_answerer(model)))
        assert actual.probability == pytest.approx(expected.probability, rel=1e-4)
        assert client.manifest.model == model

    server.versions[2] = get_export("mql")
    assert_matches_model(unpinned_client, "mql")
    assert_matches_model(pinned_client, "htreemn")

    predict = server.loader.predict

    def predict_then_replace_version(*arguments):
        server.versions = {3: get_export("htreemn")}
        return predict(*arguments)

    server.loader = types.SimpleNamespace(predict=predict_then_replace_version)
    assert_matches_model(unpinned_client, "htreemn")
    with pytest.raises(MqlError, match="Servable not found"):
        pinned_client.ask(VIDEO, QUESTIONS)


@pytest.mark.parametrize("protocol", [None, *ADDRESSES])
def test_unknown_words_rejected(server, get_answerer, protocol):
    client = get_answerer("htreemn")
    if protocol:
        client = Answerer(server=ADDRESSES[protocol].format(*server.ports))
    for method in (client.ask, client.explain, client.request):
        with pytest.raises(MqlError, match="Question 2 .* 2 of its 3 words .*: xqzvw, blorptk\\."):
            method(VIDEO, ["who runs?", "What xqzvw, blorptk?"])
    with pytest.raises(MqlError, match="has no words"):
        client.ask(VIDEO, ["#, %"])
    assert client.ask(VIDEO, ["What animal xqzvw blorptk?"])[0][0].answer in samples.ANIMALS


@pytest.mark.parametrize("protocol", ADDRESSES)
def test_connection_errors(server, protocol):
    address = ADDRESSES[protocol]
    for invalid_address, message in (
        (address.format(*server.ports) + "x", "rejected the request: Servable not found"),
        (address.format(*[find_free_port()] * 2), "Cannot reach .*Connection refused"),
        (address.format(*reversed(server.ports)), "Is that TF Serving's (REST|gRPC) port"),
        ("127.0.0.1:8501", "is neither http://"),
    ):
        with pytest.raises(MqlError, match=message):
            Answerer(server=invalid_address)
    server.delay, start_time = 2, time.monotonic()
    with pytest.raises(MqlError, match="did not respond within 0.2 s"):
        Answerer(server=address.format(*server.ports), timeout=0.2)
    assert time.monotonic() - start_time < server.delay


def test_prompt_continues_after_error(server, toy_sources, monkeypatch, capsys):
    stdin = io.StringIO("What animal is running?\n\n???\nwhere is the man standing\n")
    stdin.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", stdin)
    ask.run_command(
        [],
        str(toy_sources / "features/v001.npy"),
        1,
        server=ADDRESSES["grpc"].format(*server.ports),
    )
    output = capsys.readouterr()
    assert re.findall(r"%  (\w+)", output.out) == ["cat", "kitchen"]
    assert "has no words" in output.err


def test_choices_and_trees_flags(server, toy_sources, tmp_path):
    def run_ask(*flags):
        common_flags = {
            "server": ADDRESSES["grpc"].format(*server.ports),
            "json": tmp_path / "a.json",
        }
        common_flags["video"] = toy_sources / "features/v001.npy"
        questions, flag_values = ask.COMMAND.parse_arguments(
            [*samples.format_flags(common_flags), *flags, "what animal runs"]
        )
        ask.run_command(questions, **flag_values)
        return {
            a["answer"]: a["probability"]
            for a in json.loads(common_flags["json"].read_text())[0]["answers"]
        }

    assert run_ask("--choices=dog, cat").keys() == {"dog", "cat"}
    assert run_ask("--choices=yes, a cat|no").keys() == {"yes, a cat", "no"}
    (tmp_path / "trees").write_text("(S (W what) (W animal) (W runs))\n")
    assert run_ask(f"--trees={tmp_path}/trees") != run_ask()
