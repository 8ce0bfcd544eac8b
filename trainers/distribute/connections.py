"""Aborts this process's TCP connections to a task.

TensorFlow's RPCs have no deadline, and not all can be cancelled. One that is pending on a hung task
also blocks every membership change. Shutting down its socket makes it fail as if the task had died.
"""

import contextlib
import os
import socket
from collections.abc import Collection

type Endpoint = tuple[str, int]


def resolve_endpoints(address: str) -> set[Endpoint]:
    """Returns the IP addresses and port of `host:port`; none if the host cannot be resolved."""
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError):
        results = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        return {(str(socket_address[0]), int(port)) for *_, socket_address in results}
    return set()


def abort_connections(endpoints: Collection[Endpoint]) -> None:
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := os.dup(int(name)))
            connection = socket.socket(fileno=descriptor)
            stack.callback(connection.detach)
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                host, port, *_ = connection.getpeername()
                if (host.removeprefix("::ffff:"), port) in endpoints:  # IPv4 on a dual stack.
                    connection.shutdown(socket.SHUT_RDWR)
