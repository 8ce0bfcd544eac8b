"""Parses a request's form, and describes it for OpenAPI."""

import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any

import pydantic
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from mql_tf.config import server as limits
from mql_tf.web.schemas import AskRequest
from mql_tf.web.uploads import VIDEO_ID_PATTERN

_REPEATED_FIELDS = ("question", "choices")
_MAX_FIELD_COUNT = 2 * limits.MAX_QUESTIONS_PER_REQUEST + len(AskRequest.model_fields)
_FORM_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")


def describe_form(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the OpenAPI request body with the fields of `schema` and the file `video`."""
    video = {"type": "string", "format": "binary", "description": "A video, image or .npy file."}
    schema = schema | {
        "type": "object",
        "properties": {"video": video} | schema.get("properties", {}),
    }
    return {"requestBody": {"required": True, "content": {_FORM_TYPES[0]: {"schema": schema}}}}


@contextlib.asynccontextmanager
async def open_form(request: Request) -> AsyncIterator[FormData]:
    """FastAPI's own form parameters cannot limit the number or the size of fields."""
    if not request.headers.get("content-type", "").lower().startswith(_FORM_TYPES):
        raise HTTPException(415, f"Send the fields as {_FORM_TYPES[0]}.")
    try:
        form = await request.form(
            max_files=1, max_fields=_MAX_FIELD_COUNT, max_part_size=limits.MAX_FIELD_BYTES
        )
    except ClientDisconnect, ValueError:
        raise HTTPException(400, "The request's body is incomplete or malformed.") from None
    try:
        yield form
    finally:
        await form.close()


def get_video_file(form: FormData) -> UploadFile | None:
    """Returns None if `video` is absent, or is a video id."""
    video = form.get("video")
    if isinstance(video, str) and not re.fullmatch(VIDEO_ID_PATTERN, video):
        raise HTTPException(
            400, "`video` must be a file (with curl, -F video=@FILE). No path or URL is opened."
        )
    return video if isinstance(video, UploadFile) else None


def parse_ask_request(form: FormData) -> AskRequest:
    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        if name == "video" and isinstance(value, UploadFile):
            continue
        field_name = "video_id" if name == "video" else name
        if name in _REPEATED_FIELDS:
            fields.setdefault(name, []).append(value)
        elif fields.setdefault(field_name, value) != value:
            raise HTTPException(400, f"`{field_name[:40]}` has two values.")
    try:
        request = AskRequest.model_validate(fields)
    except pydantic.ValidationError as error:
        messages = (
            f"`{str(x['loc'][0])[:40]}`: {x['msg']}." for x in error.errors()[:5] if x["loc"]
        )
        raise HTTPException(400, " ".join(messages) or "A field is invalid.") from None
    if bool(request.video_id) == (get_video_file(form) is not None):
        raise HTTPException(400, "Send either the file `video` or a `video_id`.")
    return request
