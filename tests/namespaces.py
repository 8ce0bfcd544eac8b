"""Isolated hosts for tests that start daemons, and the check for the programs that they need."""

import contextlib
import os
import pathlib
import shutil
import subprocess
import time

import psutil
import pytest

# `.ci/run` sets it, so that a missing prerequisite fails the test instead of skipping it.
REQUIRE_VARIABLE = "MQL_REQUIRE_SCHEDULERS"
_NAMESPACE_FLAGS = ("--net", "--uts", "--pid", "--mount")
# PID 1 exits at the end of its standard input, also when the test process is killed. The kernel
# then kills every other process in the PID namespace.
_INIT_SCRIPT = """
    set -e
    hostname "$0"
    mount -t tmpfs tmpfs /run
    ip link set lo up
    echo ready
    read -r
"""


def require_programs(*programs):
    """Skips the test unless the user is root and `programs` are on the PATH."""
    missing = [name for name in ("unshare", "nsenter", "ip", *programs) if not shutil.which(name)]
    if os.geteuid():
        missing.append("root")
    if missing:
        report = pytest.fail if os.environ.get(REQUIRE_VARIABLE) else pytest.skip
        report(f"needs {', '.join(missing)}")


def poll_until(condition, timeout):
    """Waits for a condition that is expensive to evaluate, because it starts a process."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


class IsolatedHost(contextlib.AbstractContextManager):
    """Private network, PID, mount and UTS namespaces. The only interface is loopback."""

    def __init__(self, name, log_directory, environment=None):
        self.name, self._log_directory = name, pathlib.Path(log_directory)
        self._environment = os.environ | (environment or {})
        self._processes = []
        command = ["unshare", *_NAMESPACE_FLAGS, "--fork", "--kill-child", "--mount-proc"]
        self._unshare = subprocess.Popen(
            [*command, "bash", "-c", _INIT_SCRIPT, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._unshare.stdout.readline() == b"ready\n", "cannot create the namespaces"
        (self.init_process,) = psutil.Process(self._unshare.pid).children()

    def _wrap_command(self, command, directory):
        target = f"--target={self.init_process.pid}"
        return ["nsenter", target, *_NAMESPACE_FLAGS, "env", "-C", directory, *map(str, command)]

    def run(self, *command, directory="/", stdin="", check=True, timeout=60):
        result = subprocess.run(
            self._wrap_command(command, directory),
            env=self._environment,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not (check and result.returncode), result.stderr
        return result

    def start_daemon(self, *command):
        with open(self._log_directory / f"{self.name}-{command[0]}.log", "a") as log:
            process = subprocess.Popen(
                self._wrap_command(command, "/"),
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)

    def connect(self, peer, interface):
        """Creates a veth pair between this host and `peer`. Both ends are named `interface`."""
        own_end, peer_end = (
            ["name", interface, "netns", str(host.init_process.pid)] for host in (self, peer)
        )
        network_flag = f"--net=/proc/{self.init_process.pid}/ns/net"
        command = ["ip", "link", "add", *own_end, "type", "veth", "peer", *peer_end]
        subprocess.run(["nsenter", network_flag, *command], check=True)

    def shut_down(self):
        """Kills every process of the host."""
        self._unshare.stdin.close()
        self._unshare.wait(30)
        self._unshare.stdout.close()
        for process in self._processes:
            process.wait(30)

    def __exit__(self, *_):
        self.shut_down()
