"""A real Slurm cluster whose controller and nodes are isolated hosts on a private bridge."""

import contextlib
import os
import pathlib
import re
import secrets
import tempfile

from tests.namespaces import IsolatedHost, poll_until, require_programs

_CONTROLLER_NAME = "controller"
_GPU_DEVICE_FILES = ("/dev/null", "/dev/zero")  # Slurm only requires that the files exist.


def _create_config(directory, node_names, core_count):
    settings = {
        "ClusterName": "mql",
        "SlurmctldHost": _CONTROLLER_NAME,
        "SlurmUser": "root",
        "AuthInfo": f"socket={directory}/munge.socket,cred_expire=5",  # Also the requeue delay.
        "StateSaveLocation": f"{directory}/state",
        "SlurmdSpoolDir": "/run/slurmd",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",  # Needs no cgroups.
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "SchedulerParameters": "bf_interval=1,sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",  # The nodes have more cores than the machine.
        "GresTypes": "gpu",
        "KillWait": 1,
        "NodeName": f"{','.join(node_names)} CPUs={core_count} RealMemory=64000 Gres=gpu:2",
        "PartitionName": "main Nodes=ALL Default=YES",
    }
    return "".join(f"{name}={value}\n" for name, value in settings.items())


class SlurmCluster:
    def __init__(self, controller, nodes):
        self.controller, self.nodes = controller, nodes

    def submit(self, script, directory, *flags):
        """Submits `script` from `directory`, with its `bin` on the PATH. Returns the job ID."""
        command = ["env", f"PATH={directory}/bin:{os.environ['PATH']}", "sbatch", "--parsable"]
        return int(self.controller.run(*command, *flags, directory=directory, stdin=script).stdout)

    def read_job(self, job_id):
        """Returns the fields of the job, or of its first heterogeneous component."""
        output = self.controller.run("scontrol", "--oneliner", "show", "job", job_id).stdout
        return dict(re.findall(r"(\w+)=(\S*)", output.splitlines()[0]))

    def wait_for_exit(self, job_id, timeout=60):
        """Returns the job's exit status, once Slurm has ended all of its processes."""
        command = ("squeue", "--noheader", f"--jobs={job_id}")
        poll_until(lambda: not self.controller.run(*command).stdout, timeout)
        status, signal_number = map(int, self.read_job(job_id)["ExitCode"].split(":"))
        return 128 + signal_number if signal_number else status

    def fail_node(self, name):
        """Kills the node, and marks it as down without waiting for SlurmdTimeout."""
        self.nodes[name].shut_down()
        self.controller.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=test")


@contextlib.contextmanager
def start_slurm_cluster(node_names, core_count):
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    with contextlib.ExitStack() as stack:
        # pytest's temporary directories can exceed the maximum length of a socket path.
        directory = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / "slurm.conf").write_text(_create_config(directory, node_names, core_count))
        gres_lines = [f"Name=gpu File={path}\n" for path in _GPU_DEVICE_FILES]
        (directory / "gres.conf").write_text("".join(gres_lines))
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(secrets.token_bytes(64))
        names = (_CONTROLLER_NAME, *node_names)
        addresses = {name: f"10.0.0.{index}" for index, name in enumerate(names, 1)}
        host_lines = [f"{address} {name}\n" for name, address in addresses.items()]
        (directory / "hosts").write_text("".join(["127.0.0.1 localhost\n", *host_lines]))

        environment = {"SLURM_CONF": f"{directory}/slurm.conf", "no_grpc_proxy": ",".join(names)}
        controller, *nodes = hosts = [
            stack.enter_context(IsolatedHost(name, directory, environment)) for name in names
        ]
        controller.run("ip", "link", "add", controller.name, "type", "bridge")
        for node in nodes:
            controller.connect(node, interface=node.name)
            controller.run("ip", "link", "set", node.name, "master", controller.name, "up")
        for host in hosts:
            host.run("ip", "address", "add", f"{addresses[host.name]}/24", "dev", host.name)
            host.run("ip", "link", "set", host.name, "up")
            host.run("mount", "--bind", directory / "hosts", "/etc/hosts")

        controller.start_daemon(
            *("munged", "--foreground", "--force", f"--key-file={directory}/munge.key"),
            *(f"--socket={directory}/munge.socket", "--pid-file=/run/munged.pid"),
            "--seed-file=/run/munged.seed",
        )
        poll_until((directory / "munge.socket").exists, timeout=10)
        controller.start_daemon("slurmctld", "-D")
        poll_until(lambda: not controller.run("scontrol", "ping", check=False).returncode, 20)
        for node in nodes:
            node.start_daemon("slurmd", "-D")
        state_command = ("sinfo", "--noheader", "--format=%T")
        try:
            poll_until(lambda: controller.run(*state_command).stdout.split() == ["idle"], 20)
            yield SlurmCluster(controller, {node.name: node for node in nodes})
        finally:
            for path in directory.glob("*.log"):  # pytest shows them if the test fails.
                print(f"{path.name}:\n{path.read_text()[-1500:]}")
