"""Calls TF Serving by REST or gRPC."""

import http
import re
from typing import Any

import numpy as np
import tensorflow as tf

from mql_tf.errors import MqlError
from mql_tf.export.request_encoding import Arrays, encode_grpc_request, encode_rest_request
from mql_tf.serving.backend import Backend, ServerError, VersionUnavailableError, decode_strings

_ADDRESS_PATTERN = re.compile(
    r"(?P<scheme>https?|grpcs?)://(?P<host>[^/\s@]+)"
    r"(?:(?P<prefix>(?:/[^/\s]+)*?)/v1/models)?(?:/(?P<name>[\w.-]+))?"
    r"(?:/versions/(?P<version>\d{1,18}))?(?::predict|/)?",
    re.ASCII,
)
_DEFAULT_MODEL_NAME = "model"  # As in TF Serving's Docker image.


def create_client(address: str, timeout: float) -> Backend:
    """Returns a client that pins each call to a version, so features always match the model."""
    match = _ADDRESS_PATTERN.fullmatch(address)
    if not match:
        raise MqlError(
            f"--server {address!r} is neither http://HOST:8501/v1/models/NAME nor "
            "grpc://HOST:8500/NAME. Either may end in /versions/N."
        )
    if not 0 < timeout < 10**6:
        raise MqlError(f"--timeout must be a positive number of seconds, not {timeout}.")
    url_parts = match.groupdict("") | {"name": match["name"] or _DEFAULT_MODEL_NAME}
    client_class = _RestClient if url_parts["scheme"].startswith("http") else _GrpcClient
    return client_class(address, timeout, **url_parts)


def pin_version(address: str, timeout: float) -> str:
    """Returns `address` with `/versions/N`: its own version, or else the server's newest."""
    version = create_client(address, timeout).update_version()
    base_address = re.sub(r"(/versions/\d+)?(:predict|/)?$", "", address, count=1)
    return f"{base_address}/versions/{version}"


class _RemoteBackend:
    def __init__(self, address: str, timeout: float, requested_version: str) -> None:
        self._address, self._timeout = address, timeout
        self._requested_version, self._version = requested_version, 0

    def update_version(self) -> int:
        """Selects the version in the address if there is one, otherwise the newest available."""
        if self._requested_version:
            self._version = int(self._requested_version)
        elif available_versions := self._list_available_versions():
            self._version = max(available_versions)
        else:
            raise self._create_request_error("no version is available yet")
        return self._version

    def _list_available_versions(self) -> list[int]:
        raise NotImplementedError

    def _create_timeout_error(self) -> MqlError:
        return ServerError(
            f"{self._address} did not respond within {self._timeout:g} s (--timeout)."
        )

    def _create_connection_error(self, cause: object, protocol: str) -> MqlError:
        return ServerError(
            f"Cannot reach {self._address}: {cause}\nIs that TF Serving's {protocol} port?"
        )

    def _create_request_error(self, message: object, not_found: bool = False) -> MqlError:
        error_type = VersionUnavailableError if not_found else ServerError
        return error_type(f"{self._address} rejected the request: {str(message)[:1000]}")


class _RestClient(_RemoteBackend):
    def __init__(self, address: str, timeout: float, **url_parts: str) -> None:
        import requests

        super().__init__(address, timeout, url_parts["version"])
        self._session = requests.Session()
        self._model_url = "{scheme}://{host}{prefix}/v1/models/{name}".format(**url_parts)

    def call_signature(self, signature: str, inputs: Arrays) -> Arrays:
        url = f"{self._model_url}/versions/{self._version}:predict"
        outputs = self._send_request("POST", url, "outputs", encode_rest_request(signature, inputs))
        if not isinstance(outputs, dict):
            raise self._create_request_error("its model is not an export of mql-tf")
        return {name: np.array(value) for name, value in outputs.items()}

    def _list_available_versions(self) -> list[int]:
        statuses = self._send_request("GET", self._model_url, "model_version_status")
        return [int(status["version"]) for status in statuses if status["state"] == "AVAILABLE"]

    def _send_request(self, method: str, url: str, key: str, body: str | None = None) -> Any:
        import requests

        headers, timeout = {"Content-Type": "application/json"}, self._timeout
        try:
            response = self._session.request(
                method, url, data=body, headers=headers, timeout=timeout, allow_redirects=False
            )
            content = response.json()
        except requests.Timeout:
            raise self._create_timeout_error() from None
        except requests.JSONDecodeError:
            content = None
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            raise self._create_connection_error(cause, "REST") from None
        if not isinstance(content, dict) or not {key, "error"} & content.keys():
            reason = f"HTTP {response.status_code} with an unexpected body"
            raise self._create_connection_error(reason, "REST")
        if key not in content:
            not_found = response.status_code == http.HTTPStatus.NOT_FOUND
            raise self._create_request_error(content["error"], not_found)
        return content[key]


class _GrpcClient(_RemoteBackend):
    def __init__(self, address: str, timeout: float, **url_parts: str) -> None:
        import grpc
        from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

        super().__init__(address, timeout, url_parts["version"])
        self._model_name, host = url_parts["name"], url_parts["host"]
        options = [("grpc.max_receive_message_length", -1)]
        if url_parts["scheme"] == "grpcs":
            channel = grpc.secure_channel(host, grpc.ssl_channel_credentials(), options)
        else:
            channel = grpc.insecure_channel(host, options)
        self._prediction_stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        self._model_stub = model_service_pb2_grpc.ModelServiceStub(channel)

    def call_signature(self, signature: str, inputs: Arrays) -> Arrays:
        request = encode_grpc_request(signature, inputs)
        request.model_spec.version.value = self._version
        outputs = self._send_request(self._prediction_stub.Predict, request).outputs
        return {name: decode_strings(tf.make_ndarray(proto)) for name, proto in outputs.items()}

    def _list_available_versions(self) -> list[int]:
        from tensorflow_serving.apis import get_model_status_pb2

        request = get_model_status_pb2.GetModelStatusRequest()
        statuses = self._send_request(self._model_stub.GetModelStatus, request).model_version_status
        return [status.version for status in statuses if status.state == status.AVAILABLE]

    def _send_request(self, method: Any, request: Any) -> Any:
        import grpc

        request.model_spec.name = self._model_name
        try:
            return method(request, timeout=self._timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise self._create_timeout_error() from None
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise self._create_connection_error(error.details(), "gRPC") from None
            not_found = error.code() == grpc.StatusCode.NOT_FOUND
            raise self._create_request_error(error.details(), not_found) from None
