"""Binds the socket, loads the model and runs the HTTP server."""

import contextlib
import ipaddress
import os
import re
import socket
import tempfile
from collections.abc import Iterator

import uvicorn

from mql_tf.config.server import TOKEN_VARIABLE, ServerConfig
from mql_tf.errors import MqlError
from mql_tf.io.user_text import read_user_text
from mql_tf.runtime.progress import log_status
from mql_tf.serving.model_source import ZERO_SHOT_NOTICE, ModelSource
from mql_tf.web.app import create_app
from mql_tf.web.model_loader import ModelLoader

_MIN_TOKEN_LENGTH = 16
_SHUTDOWN_SECONDS = 30


def serve(source: ModelSource, config: ServerConfig) -> None:
    """Serves until SIGINT or SIGTERM, finishes the pending requests, and deletes the uploads."""
    with open_server(source, config) as (server, listener):
        server.run([listener])


@contextlib.contextmanager
def open_server(
    source: ModelSource, config: ServerConfig
) -> Iterator[tuple[uvicorn.Server, socket.socket]]:
    token = _read_token(config)
    with (
        _bind_socket(config, has_token=bool(token)) as listener,
        tempfile.TemporaryDirectory(prefix="mql-serve-") as directory,
    ):
        if source.is_zero_shot:
            log_status(ZERO_SHOT_NOTICE)
        models = ModelLoader(source)
        server_config = uvicorn.Config(
            create_app(models, config, token, directory),
            loop="asyncio",
            ws="none",
            log_level="warning",
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        log_status(f"Serving {models.current.answerer.name} at {url}")
        yield uvicorn.Server(server_config), listener


def _read_token(config: ServerConfig) -> str:
    if not config.token_file and not os.environ.get(TOKEN_VARIABLE):
        return ""
    text = read_user_text(config.token_file) if config.token_file else os.environ[TOKEN_VARIABLE]
    if not re.fullmatch(f"[!-~]{{{_MIN_TOKEN_LENGTH},}}", token := text.strip()):
        raise MqlError(
            f"The token must be at least {_MIN_TOKEN_LENGTH} ASCII characters, without spaces. "
            "`openssl rand -hex 16` generates one."
        )
    return token


def _bind_socket(config: ServerConfig, has_token: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[
            0
        ]
        if not (has_token or ipaddress.ip_address(address[0]).is_loopback):
            raise MqlError(
                f"--host {config.host} is reachable from other machines, so it needs a token. Set "
                f"{TOKEN_VARIABLE}, or pass --token_file."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise MqlError(f"Cannot listen on {config.host}, port {config.port}: {error}") from None
    # Connections inherit it. Otherwise a response's body waits 40 ms for a delayed acknowledgment.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
