"""ASGI middleware that rejects a request before its body is read, and limits the body."""

import asyncio
import dataclasses
import ipaddress
import re
import secrets
import socket

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mql_tf.config import server as limits
from mql_tf.config.server import ServerConfig

_PUBLIC_PATHS = {"/", "/page.js", "/page.css", "/healthz", "/openapi.json"}
_MIN_UPLOAD_BYTES = 2**20  # A smaller body stays in memory.
_HOST_PATTERN = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d{1,5})?", re.ASCII)
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data: blob:; media-src blob:; frame-ancestors 'none'; "
    "form-action 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_overload_error(subject: str) -> HTTPException:
    return HTTPException(429, f"The server is at its limit of {subject}.", {"Retry-After": "1"})


def create_error_response(error: HTTPException) -> JSONResponse:
    message = error.detail.encode(errors="replace").decode()
    return JSONResponse({"error": message}, error.status_code, error.headers)


@dataclasses.dataclass
class RequestCounts:
    requests: int = 0
    uploads: int = 0


class Guards:
    def __init__(
        self, app: ASGIApp, config: ServerConfig, token: str, counts: RequestCounts
    ) -> None:
        self._app, self._config, self._token, self._counts = app, config, token, counts
        self._proxy_hosts = set(config.allowed_hosts.lower().replace(",", " ").split())
        own_names = {"localhost", config.host.lower(), socket.gethostname().lower()}
        self._allowed_hosts = self._proxy_hosts | own_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, is_post = Headers(scope=scope), scope["method"] == "POST"
        byte_count = int(headers.get("content-length", 0))  # The HTTP parser has validated it.
        is_upload = is_post and (byte_count > _MIN_UPLOAD_BYTES or "transfer-encoding" in headers)
        try:
            self._validate_source(headers)
            if scope["path"] not in _PUBLIC_PATHS:
                self._validate_token(headers)
            self._validate_size(byte_count)
            if is_post and self._counts.requests >= self._config.max_queue:
                raise create_overload_error(f"{self._config.max_queue} requests in progress")
            if is_upload and self._counts.uploads >= limits.MAX_CONCURRENT_UPLOADS:
                raise create_overload_error(f"{limits.MAX_CONCURRENT_UPLOADS} concurrent uploads")
        except HTTPException as error:
            return await create_error_response(error)(scope, receive, send_with_headers)
        self._counts.requests += is_post
        self._counts.uploads += is_upload
        try:
            return await self._app(scope, self._limit_body(receive), send_with_headers)
        finally:
            self._counts.requests -= is_post
            self._counts.uploads -= is_upload

    def _validate_source(self, headers: Headers) -> None:
        """Rejects DNS rebinding, which needs a DNS name, and requests from other sites' pages."""
        host = headers.get("host", "").lower()
        if (name := _get_host_name(host)) not in self._allowed_hosts and not _is_ip_address(name):
            raise HTTPException(400, f"The Host {host[:100]!r} is not among --allowed_hosts.")
        if (origin := headers.get("origin")) is not None:
            origin_host = origin.lower().partition("://")[2]
            if origin_host != host and _get_host_name(origin_host) not in self._proxy_hosts:
                raise HTTPException(403, f"The Origin {origin[:100]!r} is another site.")

    def _validate_token(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        is_valid = secrets.compare_digest(token.strip().encode(), self._token.encode())
        if self._token and not (is_valid and scheme.lower() == "bearer"):
            message = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _validate_size(self, byte_count: int) -> None:
        if byte_count > self._config.max_upload_bytes:
            limit = self._config.max_upload_mb
            raise HTTPException(413, f"The request is over the limit of {limit:g} MiB.")

    def _limit_body(self, receive: Receive) -> Receive:
        byte_count = 0

        async def receive_within_limits() -> Message:
            nonlocal byte_count
            try:
                async with asyncio.timeout(limits.BODY_TIMEOUT_SECONDS):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The request's body stalled.") from None
            byte_count += len(message.get("body", b""))
            self._validate_size(byte_count)
            return message

        return receive_within_limits


def _get_host_name(host: str) -> str:
    match = _HOST_PATTERN.fullmatch(host)
    return match[1] or match[2] if match else ""


def _is_ip_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name).version)
    except ValueError:
        return False
