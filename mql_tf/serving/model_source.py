"""Identifies the model that a command answers with: an export, a server, or the zero-shot model."""

import dataclasses

from mql_tf.export import versions
from mql_tf.export.manifest import MANIFEST_PATH
from mql_tf.io import files
from mql_tf.serving import client
from mql_tf.serving.ask import Answerer
from mql_tf.serving.zero_shot import ZeroShotAnswerer

type AnyAnswerer = Answerer | ZeroShotAnswerer

ZERO_SHOT_NOTICE = (
    "--model is not set; using the pretrained BLIP-VQA. It is not trained on your data."
)


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """The location of a model. With neither `model` nor `server`, it is the zero-shot model."""

    model: files.PathLike | None = None
    server: str = ""
    timeout: float = 30.0
    manifest_hash: str = ""  # Of a pinned export, which may be deleted and exported again.

    @property
    def is_zero_shot(self) -> bool:
        return self.model is None and not self.server

    @property
    def version(self) -> str:
        """The last path component of a pinned source, which is its version number."""
        return (self.server or str(self.model or "")).rpartition("/")[2]

    def pin_newest_version(self) -> ModelSource:
        """Returns a source that refers to the current version, even after another is added."""
        model = self.model and files.to_absolute_path(versions.find_newest_version(self.model))
        server = self.server and client.pin_version(self.server, self.timeout)
        manifest_hash = files.hash_file(files.join_path(model, *MANIFEST_PATH)) if model else ""
        return ModelSource(model, server, self.timeout, manifest_hash)

    def create_answerer(self, lazy: bool = False) -> AnyAnswerer:
        if self.is_zero_shot:
            return ZeroShotAnswerer()
        return Answerer(self.model, server=self.server, timeout=self.timeout, lazy=lazy)
