import contextlib
import shutil
import threading
import types

import numpy as np
import pytest
import requests

from mql_tf.config.server import ServerConfig
from mql_tf.serving import moments
from mql_tf.serving.model_source import ModelSource
from mql_tf.web import model_loader
from mql_tf.web.server import open_server
from tests.color_task import COLORS, use_fake_backbone
from tests.processes import wait_until


@pytest.fixture
def start_server(color_task, tmp_path, monkeypatch):
    """Returns a function that serves a copy of the export on loopback, in a thread."""
    # A full collection of the test process takes seconds.
    monkeypatch.setattr(model_loader.garbage_collection, "release_memory", lambda: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    export = shutil.copytree(color_task.export, tmp_path / "export")
    with contextlib.ExitStack() as stack:

        def start_thread(source=None, **settings):
            config = ServerConfig(port=0, **{"poll_seconds": 0.05} | settings)
            server, listener = stack.enter_context(
                open_server(source or ModelSource(export), config)
            )
            port = listener.getsockname()[1]
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            wait_until(lambda: server.started)
            return Client(port, export, next(tmp_path.glob("mql-serve-*")))

        yield start_thread


@pytest.fixture
def fake_siglip(monkeypatch):
    """Embeds a frame as its mean color, and a question as the color that it names."""

    def embed_texts(texts):
        return np.array([[color in text for color in COLORS] for text in texts], np.float32)

    tower = types.SimpleNamespace(compute_text_embeddings=embed_texts)
    monkeypatch.setattr(moments, "SiglipText", lambda _: tower)
    with use_fake_backbone("siglip"):
        yield


class Client:
    def __init__(self, port, export, upload_directory):
        self.port, self.export, self.upload_directory = port, export, upload_directory
        self.url = f"http://127.0.0.1:{port}"

    def send_request(self, method, path, **options):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, timeout=60, **options)

    def ask(self, question, video=None, headers=None, **fields):
        content = video if isinstance(video, bytes | None) else video.read_bytes()
        files = None if content is None else {"video": ("clip.mp4", content)}
        data = {"question": question, **fields}
        return self.send_request("POST", "/v1/ask", data=data, files=files, headers=headers)

    def read_metric(self, name):
        lines = self.send_request("GET", "/metrics").text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))
