"""The routes of the HTTP API. docs/http.md describes them."""

import asyncio
import contextlib
import functools
import importlib.resources
from collections.abc import AsyncIterator
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

import mql_tf
from mql_tf.config.server import ServerConfig
from mql_tf.errors import MqlError
from mql_tf.runtime.progress import log_status
from mql_tf.serving.backend import ServerError, VersionUnavailableError
from mql_tf.web import forms, guards, schemas
from mql_tf.web.batcher import Batcher
from mql_tf.web.cache import ResultCache
from mql_tf.web.metrics import Metrics, Reading, RequestRecorder
from mql_tf.web.model_loader import ModelLoader
from mql_tf.web.service import AskHandler, SharedResources
from mql_tf.web.uploads import Upload, UploadStore

_DISCONNECT_POLL_SECONDS = 0.5
_CLIENT_CLOSED_STATUS = 499  # As in nginx. Only the metrics show it.
_PAGE_FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}


class Api:
    def __init__(self, models: ModelLoader, config: ServerConfig, upload_directory: str) -> None:
        self._models, self._config = models, config
        self._uploads = UploadStore(upload_directory, config)
        self._cache, self.counts = ResultCache(config.cache_mb * 2**20), guards.RequestCounts()
        self.metrics = Metrics(self._read_state)
        self._resources = SharedResources(self._cache, Batcher(self.metrics.batch_size.observe))

    async def ask(self, request: Request) -> Response:
        """Answers questions about a video. A multi-question model answers them jointly."""
        async with forms.open_form(request) as form:
            fields, file = forms.parse_ask_request(form), forms.get_video_file(form)
            upload = (
                await self._uploads.add(file.file) if file else self._uploads.get(fields.video_id)
            )
        task = asyncio.create_task(self._create_response(upload, fields))
        while not (await asyncio.wait([task], timeout=_DISCONNECT_POLL_SECONDS))[0]:
            if await request.is_disconnected():
                task.cancel()
                return Response(status_code=_CLIENT_CLOSED_STATUS)
        if upload.id not in self._uploads:  # It was deleted or evicted during the request.
            self._cache.remove_video(upload.id)
        response = task.result()
        for result in response["results"]:
            self.metrics.questions.labels("abstained" if result["abstained"] else "answered").inc()
        return JSONResponse(response)

    async def _create_response(self, upload: Upload, fields: schemas.AskRequest) -> dict[str, Any]:
        try:
            return await self._ask_current_model(upload, fields)
        except VersionUnavailableError:  # TF Serving unloads a version when it has the next.
            await self._models.load_newest_version()
            return await self._ask_current_model(upload, fields)

    async def _ask_current_model(
        self, upload: Upload, fields: schemas.AskRequest
    ) -> dict[str, Any]:
        model = self._models.current
        response = await AskHandler(
            self._resources, model.answerer, upload, fields
        ).create_response()
        return response | {"video_id": upload.id, "model_version": model.source.version}

    async def upload_video(self, request: Request) -> schemas.UploadResponse:
        """Stores a video, and returns the id for later questions."""
        async with forms.open_form(request) as form:
            if not (file := forms.get_video_file(form)):
                raise HTTPException(400, "Send the file `video`.")
            upload = await self._uploads.add(file.file)
        return schemas.UploadResponse(video_id=upload.id, duration=upload.duration)

    async def delete_video(self, video_id: str) -> None:
        """Deletes a stored video and its cached features."""
        self._cache.remove_video(video_id)
        self._uploads.remove(video_id)

    async def describe_model(self) -> schemas.ModelResponse:
        """Returns the served model and the limits on a video."""
        return schemas.ModelResponse(
            model=self._models.current.answerer.name,
            version=self._models.current.source.version,
            max_upload_bytes=self._config.max_upload_bytes,
            max_duration=self._config.max_duration,
        )

    async def get_health(self) -> dict[str, str]:
        """Succeeds once the model is loaded. It needs no token."""
        return {"status": "ok"}

    async def get_metrics(self) -> Response:
        """Returns metrics in Prometheus's text format."""
        content = prometheus_client.generate_latest(self.metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    def _read_state(self) -> list[Reading]:
        version = self._models.current.source.version
        return [
            (
                "mql_model_version",
                "The served version.",
                int(version) if version.isdecimal() else 0,
            ),
            ("mql_version_errors_total", "Failed checks or loads.", self._models.failure_count),
            ("mql_requests_in_progress", "Requests that --max_queue limits.", self.counts.requests),
            ("mql_cache_bytes", "Memory of cached features.", self._cache.byte_count),
            ("mql_cache_hits_total", "Cache hits.", self._cache.hit_count),
            ("mql_cache_misses_total", "Cache misses.", self._cache.miss_count),
            ("mql_upload_bytes", "Disk space of stored videos.", self._uploads.byte_count),
        ]


def create_app(
    models: ModelLoader, config: ServerConfig, token: str, upload_directory: str
) -> FastAPI:
    @contextlib.asynccontextmanager
    async def poll_versions(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(models.poll_versions(config.poll_seconds))
        yield
        task.cancel()

    api = Api(models, config, upload_directory)
    app = FastAPI(
        title="mql-tf",
        version=mql_tf.__version__,
        lifespan=poll_versions,
        docs_url=None,  # Swagger UI and ReDoc load scripts from the network.
        redoc_url=None,
        responses={"4XX": {"model": schemas.ErrorResponse}},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((HTTPException, MqlError), _handle_error),
    )
    ask_form = forms.describe_form(schemas.AskRequest.model_json_schema())
    app.post("/v1/ask", response_model=schemas.AskResponse, openapi_extra=ask_form)(api.ask)
    app.post("/v1/videos", openapi_extra=forms.describe_form({"required": ["video"]}))(
        api.upload_video
    )
    app.delete("/v1/videos/{video_id}", status_code=204)(api.delete_video)
    app.get("/v1/model")(api.describe_model)
    app.get("/healthz")(api.get_health)
    app.get("/metrics", response_class=Response)(api.get_metrics)
    for path, (name, media_type) in _PAGE_FILES.items():
        content = (importlib.resources.files(__package__) / "static" / name).read_bytes()
        app.add_route(
            path, functools.partial(_send_file, content, media_type), include_in_schema=False
        )
    if token:
        document = app.openapi()  # FastAPI caches and serves this object.
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    app.add_middleware(guards.Guards, config, token, api.counts)
    app.add_middleware(RequestRecorder, api.metrics)
    return app


async def _send_file(content: bytes, media_type: str, _: Request) -> Response:
    return Response(content, media_type=media_type)


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, ServerError):  # Its message has TF Serving's address.
        log_status(str(error))
        error = HTTPException(502, "The model server failed. The log of `mql serve` has the cause.")
    return guards.create_error_response(
        error if isinstance(error, HTTPException) else HTTPException(400, str(error))
    )
