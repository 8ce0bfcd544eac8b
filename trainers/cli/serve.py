"""Serves a model over HTTP: upload a video and ask, from a program or from a page.

Usage: mql serve [--model DIR | --server URL] [--port N]

With neither --model nor --server, the pretrained BLIP-VQA answers, with no training.
"""

import importlib.util
from typing import Any

from mql_tf.config.server import ServerConfig
from mql_tf.errors import MqlError
from trainers.cli.command import Command
from trainers.cli.flag_set import FlagSet
from trainers.cli.model_flags import define_model_flags

_EXTRA_MODULES = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")


def define_flags(flags: FlagSet) -> None:
    define_model_flags(flags)
    flags.add_fields(ServerConfig, show_defaults=True)


def run_command(
    timeout: float, model: str | None = None, server: str = "", **settings: Any
) -> None:
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        raise MqlError(
            'The server is not installed. In a clone of mql-tf, run: pip install ".[serve]"'
        )
    from mql_tf.serving.model_source import ModelSource
    from mql_tf.web.server import serve

    serve(ModelSource(model, server, timeout), ServerConfig(**settings))


COMMAND = Command("serve", __doc__, define_flags, run_command, skips_shutdown=True)

if __name__ == "__main__":
    COMMAND.main()
