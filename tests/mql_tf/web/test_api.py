"""Tests `mql serve` over loopback sockets."""

import contextlib
import http.client
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mql_tf.config.server import ServerConfig
from mql_tf.errors import MqlError
from mql_tf.io import files
from mql_tf.serving.ask import Answerer
from mql_tf.serving.model_source import ModelSource
from mql_tf.serving.moments import FrameIndex, Moment, MomentFinder
from mql_tf.video.clip import TimeSpan
from mql_tf.web import schemas, server
from tests import samples
from tests.color_task import COLOR_QUESTION, SIDE_QUESTION, LateAttention, write_color_video
from tests.mql_tf.web.conftest import Client
from tests.processes import wait_until
from tests.servers import FakeServer
from trainers.cli import ask
from trainers.evaluate import evaluate

README = pathlib.Path(__file__).parents[3] / "README.md"
TOKEN = "0123456789abcdef"


def get_answer(response):
    assert response.status_code == 200, response.text
    return response.json()["results"][0]["answers"][0]["answer"]


def assert_error(response, status, message):
    assert response.status_code == status and re.search(message, response.json()["error"])


def open_request(client, headers):
    """Sends only the headers of a request."""
    connection = http.client.HTTPConnection("127.0.0.1", client.port, timeout=20)
    connection.putrequest("POST", "/v1/ask")
    for header in {"Content-Type": "multipart/form-data; boundary=x", **headers}.items():
        connection.putheader(*header)
    connection.endheaders()
    return contextlib.closing(connection)


def test_answers_match_evaluate(start_server, color_task):
    client = start_server()
    predictions = evaluate(color_task.run, color_task.data, model=LateAttention).predictions[:9]
    for rows in (predictions[:3], predictions[3:6], predictions[6:]):
        questions = [row.question for row in rows]
        response = client.ask(questions, color_task.videos / f"{rows[0].video}.mp4", top=2).json()
        assert schemas.AskResponse(**response).model_dump(exclude_unset=True) == response
        for row, result in zip(rows, response["results"], strict=True):
            best, _ = result["answers"]
            assert best == pytest.approx(
                {"answer": row.prediction, "probability": row.probability}, abs=1e-4
            )
            assert (result["question"], result["abstained"]) == (
                row.question,
                row.question == SIDE_QUESTION,
            )
    assert client.ask(questions, video_id=response["video_id"], top=2).json() == response
    assert (
        client.read_metric("mql_cache_misses_total"),
        client.read_metric("mql_cache_hits_total"),
    ) == (3, 1)
    assert client.read_metric('mql_requests_total{route="/v1/ask",status="200"}') == 4

    assert client.send_request("DELETE", f"/v1/videos/{response['video_id']}").status_code == 204
    assert_error(client.ask(questions, video_id=response["video_id"]), 404, "Upload it again")
    assert len(list(client.upload_directory.iterdir())) == 2
    body = client.send_request("GET", "/openapi.json").json()["paths"]["/v1/ask"]["post"][
        "requestBody"
    ]
    assert {"video", "video_id", "question"} < body["content"]["multipart/form-data"]["schema"][
        "properties"
    ].keys()


def test_spans_choices_frames_and_moments(start_server, fake_siglip, tmp_path):
    client, video = (
        start_server(),
        write_color_video(tmp_path / "a.mp4", ["red", "blue", "green"], 4),
    )
    assert get_answer(client.ask(COLOR_QUESTION, video, start="0:08", end=12)) == "green"
    result = client.ask(COLOR_QUESTION, video, end=4, choices="blue|Red", explain=True).json()[
        "results"
    ][0]
    assert [answer["answer"] for answer in result["answers"]] == ["red", "blue"]
    frames = [(frame["time"], frame["weight"]) for frame in result["frames"]]
    np.testing.assert_allclose(frames, [(0.5, 0.1), (1.5, 0.2), (2.5, 0.3), (3.5, 0.4)], 1e-5)

    question = "What color is the blue screen?"
    result = client.ask(question, video, locate=True, window=4).json()["results"][0]
    actual = [(x["start"], x["end"], x["answers"][0]["answer"]) for x in result["moments"]]
    assert actual[0] == (4, 8, "blue") and sorted(actual[1:]) == [(0, 4, "red"), (8, 12, "green")]
    paths = {"json": str(tmp_path / "a.json"), "explain": str(tmp_path / "a.html")}
    ask.run_command([question], str(video), 5, locate=True, window=4, model=client.export, **paths)
    [row] = json.loads((tmp_path / "a.json").read_text())
    assert [(x["start"], x["end"], x["answers"][0]["answer"]) for x in row["moments"]] == actual
    assert re.findall(r"<span>([\d:.]+)<", (tmp_path / "a.html").read_text()) == [
        *("0:04.5", "0:05.5", "0:06.5", "0:07.5")
    ]


def test_disconnect_stops_a_search_and_delete_discards_it(start_server, color_task, monkeypatch):
    client, stop_events = start_server(), []

    def wait_for_stop(self, clip, window, stop_event):
        stop_events.append(stop_event)
        stop_event.wait(60)
        return FrameIndex(np.linspace(0, 0.1, 5), np.ones((4, 3)))

    monkeypatch.setattr(MomentFinder, "index_video", wait_for_stop)
    monkeypatch.setattr(MomentFinder, "find_moments", lambda *_: [[Moment(TimeSpan(), 1)]])
    video_id = client.ask(COLOR_QUESTION, color_task.videos / "0.mp4").json()["video_id"]
    body = f"video_id={video_id}&question=who&locate=1".encode()
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Content-Length": len(body)}
    with open_request(client, headers) as connection:
        connection.send(body)
        wait_until(lambda: stop_events)
    assert stop_events[0].wait(20)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(client.ask, "who", video_id=video_id, locate=True)
        wait_until(lambda: stop_events[1:])
        client.send_request("DELETE", f"/v1/videos/{video_id}")
        stop_events[1].set()
    assert future.result().ok and client.read_metric("mql_cache_bytes") == 0


def test_invalid_requests(start_server, color_task, tmp_path):
    client, video = start_server(max_upload_mb=0.1, max_duration=2), color_task.videos / "0.mp4"
    long_video = write_color_video(tmp_path / "long.mp4", ["red"], 2.5)
    for arguments, status, message in (
        ({"video": b"not a video"}, 422, "^The file cannot be decoded"),
        ({"video": long_video.read_bytes()[:-300]}, 422, "truncated"),
        ({"video": b""}, 422, "is empty"),
        ({"video": b"\x93NUMPY"}, 422, "not a readable .npy"),
        ({"video": long_video}, 413, "lasts 2.5 s; the limit is 2"),
        ({"video": bytes(200_000)}, 413, "limit of 0.1 MiB"),
        ({"video": None}, 400, "either the file `video` or a `video_id`"),
        ({"video": None, "video_id": str(video)}, 404, "No stored video"),
        ({"question": []}, 400, "`question`: Field required"),
        ({"question": ["who"] * 257}, 400, "at most 256"),
        ({"question": [COLOR_QUESTION, "xqz blorp"]}, 400, "Question 2 .* no word vector"),
        ({"choices": "red"}, 400, "from 2 to 100 different choices"),
        ({"question": ["who"] * 2, "choices": ["red|blue", ""]}, 400, "different choices"),
        (
            {"question": ["who"] * 130, "choices": [f"a{i}|b{i}" for i in range(130)]},
            400,
            "260 distinct",
        ),
        ({"start": "soon"}, 400, "neither seconds"),
        ({"start": 9}, 422, "ends at 0.1 s, before the start"),
        ({"questoin": "who"}, 400, "`questoin`: Extra inputs"),
        ({"headers": {"Host": "rebound.test"}}, 400, "--allowed_hosts"),
        ({"headers": {"Origin": "http://other.test"}}, 403, "another site"),
        ({"headers": {"Origin": "null"}}, 403, "another site"),
    ):
        response = client.ask(**{"question": COLOR_QUESTION, "video": video} | arguments)
        assert_error(response, status, message)
        assert str(tmp_path) not in response.text
    for location in (str(video), video.as_uri(), f"{client.url}/healthz"):
        response = client.send_request(
            "POST", "/v1/ask", data={"question": "who", "video": location}
        )
        assert_error(response, 400, "No path or URL is opened")
    assert_error(client.send_request("POST", "/v1/ask", json={}), 415, "multipart/form-data")
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert (
        client.send_request("POST", "/v1/ask", data=b"garbage", headers=headers).status_code == 400
    )
    prefix = b'--x\r\nContent-Disposition: form-data; name="video"; filename="a"\r\n\r\n'
    chunks = iter([prefix, *[bytes(50_000)] * 3])
    assert_error(
        client.send_request("POST", "/v1/ask", data=chunks, headers=headers), 413, "over the limit"
    )
    with open_request(client, {"Content-Length": 10**12}) as connection:
        assert connection.getresponse().status == 413
    assert get_answer(client.ask(COLOR_QUESTION, video, headers={"Origin": client.url})) == "red"


def test_queue_cache_and_storage_are_bounded(start_server, color_task):
    videos = [color_task.videos / f"{index}.mp4" for index in range(3)]
    storage_mb = 2.5 * videos[0].stat().st_size / 2**20
    client = start_server(max_queue=1, cache_mb=0.005, storage_mb=storage_mb)
    with open_request(client, {"Content-Length": 99}):
        wait_until(lambda: client.read_metric("mql_requests_in_progress") == 1)
        assert_error(
            response := client.ask(COLOR_QUESTION, videos[0]), 429, "1 requests in progress"
        )
        assert response.headers["Retry-After"] and client.send_request("GET", "/healthz").ok
    wait_until(lambda: client.read_metric("mql_requests_in_progress") == 0)
    ids = [client.ask(COLOR_QUESTION, video).json()["video_id"] for video in videos]
    assert [client.ask(COLOR_QUESTION, video_id=id).status_code for id in ids] == [404, 200, 200]
    assert 4000 < client.read_metric("mql_cache_bytes") <= 0.005 * 2**20
    assert len(list(client.upload_directory.iterdir())) == 2


def test_other_addresses_need_a_token(color_task, tmp_path, monkeypatch):
    monkeypatch.setattr(server.socket, "create_server", None)  # These fail before binding.
    with pytest.raises(MqlError, match="reachable from other machines, so it needs a token"):
        server.serve(ModelSource(color_task.export), ServerConfig(host="0.0.0.0"))
    (tmp_path / "token").write_text("short\n")
    with pytest.raises(MqlError, match="at least 16"):
        server.serve(ModelSource(color_task.export), ServerConfig(token_file=tmp_path / "token"))


def test_token_is_required(start_server, color_task, monkeypatch):
    monkeypatch.setenv("MQL_TOKEN", TOKEN)
    client, video = start_server(allowed_hosts="qa.example"), color_task.videos / "0.mp4"
    for value in ("", "Bearer", f"Bearer {TOKEN}0", f"Basic {TOKEN}", "Bearer é"):
        assert_error(client.ask(COLOR_QUESTION, video, {"Authorization": value}), 401, "token")
    paths = ["/", "/healthz", "/metrics", "/v1/model"]
    assert [client.send_request("GET", path).status_code for path in paths] == [200, 200, 401, 401]
    headers = {
        "Authorization": f"Bearer {TOKEN}",
        "Host": "qa.example",
        "Origin": "https://qa.example",
    }
    assert get_answer(client.ask(COLOR_QUESTION, video, headers)) == "red"


def test_concurrent_requests_share_a_batch_but_not_errors(start_server, color_task, monkeypatch):
    client, batch_sizes, release_event = start_server(), [], threading.Event()
    ids = [
        client.ask(COLOR_QUESTION, color_task.videos / f"{i}.mp4").json()["video_id"]
        for i in range(3)
    ]
    ask_batch = Answerer.ask_batch

    def wait_then_ask(self, queries, *arguments):
        batch_sizes.append(len(queries))
        assert release_event.wait(60)
        return ask_batch(self, queries, *arguments)

    monkeypatch.setattr(Answerer, "ask_batch", wait_then_ask)
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(client.ask, COLOR_QUESTION, video_id=ids[0])]
        wait_until(lambda: batch_sizes)
        futures += [pool.submit(client.ask, COLOR_QUESTION, video_id=id) for id in ids * 2]
        invalid_future = pool.submit(client.ask, "xqz blorp", video_id=ids[0])
        wait_until(lambda: client.read_metric("mql_cache_hits_total") == 8)
        release_event.set()
    assert [get_answer(x.result()) for x in futures] == ["red", *["red", "green", "blue"] * 2]
    assert_error(invalid_future.result(), 400, "^Question 1 ")
    assert batch_sizes[:2] == [1, 7]


def test_version_change_fails_no_request(start_server, color_task, capsys):
    client, video = start_server(), color_task.videos / "1.mp4"

    def publish_version(number, is_corrupt=False):
        directory = shutil.copytree(client.export / "1", client.export / ".staging")
        if is_corrupt:
            (directory / "saved_model.pb").write_text("corrupt")
        directory.rename(client.export / str(number))

    def read_version():
        assert get_answer(response := client.ask(COLOR_QUESTION, video)) == "green"
        return response.json()["model_version"]

    publish_version(2, is_corrupt=True)
    wait_until(lambda: read_version() == "1" and client.read_metric("mql_version_errors_total"))
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(wait_until, lambda: read_version() == "3") for _ in range(3)]
        publish_version(3)
    assert all(future.result() for future in futures)
    manifest_path = client.export / "3/assets.extra/mql.json"
    files.write_text(manifest_path, manifest_path.read_text().replace("LateAttention", "Renamed"))
    wait_until(lambda: client.send_request("GET", "/v1/model").json()["model"] == "Renamed")
    assert client.read_metric("mql_cache_misses_total") == 1
    assert capsys.readouterr().err.count("Still serving version 1") == 1


def test_front_of_tf_serving(start_server, color_task, c_loader):
    directory, video = str(color_task.export / "1"), color_task.videos / "2.mp4"
    with (backend := FakeServer(c_loader, "mql", {1: directory})).listen_on_loopback() as ports:
        client = start_server(
            ModelSource(server=f"grpc://127.0.0.1:{ports[1]}/mql"), poll_seconds=999
        )
        assert get_answer(client.ask(COLOR_QUESTION, video)) == "blue"
        backend.versions = {2: directory}
        assert client.ask(COLOR_QUESTION, video).json()["model_version"] == "2"
    assert_error(client.ask(COLOR_QUESTION, video), 502, "model server failed")


def test_readme_curl_line(start_server, color_task, tmp_path):
    client = start_server()
    [line] = re.findall("^curl .*", README.read_text(), re.MULTILINE)
    (tmp_path / "clips").mkdir()
    shutil.copy(color_task.videos / "0.mp4", tmp_path / "clips/party.mp4")
    command = line.replace("127.0.0.1:8000", f"127.0.0.1:{client.port}")
    [result] = json.loads(subprocess.check_output(command, shell=True, cwd=tmp_path))["results"]
    assert result["question"] in line and len(result["answers"]) == 5


def test_command_serves_features_and_cleans_up(get_export, toy_dataset, toy_sources, tmp_path):
    command = samples.create_command("serve", "--model", get_export("htreemn"), "--port", 0)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            port = re.fullmatch(
                r"Serving htreemn at http://127.0.0.1:(\d+)/\n", process.stderr.readline()
            )[1]
            response = Client(port, None, None).ask(
                "What animal is running?", toy_sources / "features/v001.npy"
            )
            assert get_answer(response) == "cat" and list(tmp_path.glob("mql-serve-*/*.npy"))
        finally:
            process.send_signal(signal.SIGTERM)
            process.communicate()
    assert process.returncode == 143 and not list(tmp_path.glob("mql-serve-*"))
