"""Liveness probes of cluster tasks."""

import asyncio
import contextlib
import socketserver
import threading
from collections.abc import Iterator, Mapping

from mql_tf.errors import MqlError

PROBE_TIMEOUT_SECONDS = 5.0
_MAX_CONCURRENT_PROBES = 512
# The HTTP/2 client preface. A gRPC server replies with a SETTINGS frame.
_REQUEST = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def find_unresponsive_tasks[Key](addresses: Mapping[Key, str]) -> dict[Key, str]:
    """Returns the `host:port` addresses that do not reply within `PROBE_TIMEOUT_SECONDS`.

    A completed connection is not enough: the kernel accepts connections for a suspended process.
    """
    if not addresses:
        return {}

    async def probe_all() -> list[bool]:
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_PROBES)
        return await asyncio.gather(*(_probe_task(a, semaphore) for a in addresses.values()))

    # A separate thread, because the caller's may already run an event loop, as in a notebook.
    replies: list[bool] = []
    thread = threading.Thread(target=lambda: replies.extend(asyncio.run(probe_all())), daemon=True)
    thread.start()
    thread.join()
    pairs = zip(addresses.items(), replies, strict=True)
    return dict(item for item, has_replied in pairs if not has_replied)


async def _probe_task(address: str, semaphore: asyncio.Semaphore) -> bool:
    host, _, port = address.rpartition(":")
    try:
        async with semaphore, asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            with contextlib.closing(writer):
                writer.write(_REQUEST)
                return bool(await reader.read(1))
    except OSError, OverflowError, UnicodeError:
        return False


class _ProbeHandler(socketserver.StreamRequestHandler):
    timeout = PROBE_TIMEOUT_SECONDS

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            self.wfile.write(self.rfile.read(len(_REQUEST)))


class _ProbeServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 1024


@contextlib.contextmanager
def serve_probes(task_name: str, address: str) -> Iterator[None]:
    """Replies to probes on the port of `address`, until TensorFlow's server takes it over."""
    port = int(address.rpartition(":")[2])
    try:
        server = _ProbeServer(("", port), _ProbeHandler)
    except (OSError, OverflowError) as error:
        raise MqlError(f"{task_name} cannot listen on port {port}: {error}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
