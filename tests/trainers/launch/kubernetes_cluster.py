"""A real Kubernetes control plane on an isolated host. It has no node, so no pod runs."""

import contextlib
import json
import secrets

from tests.namespaces import IsolatedHost, poll_until, require_programs

_SERVER_URL = "https://127.0.0.1:6443"
_ETCD_URL = "http://127.0.0.1:2379"


class ControlPlane:
    def __init__(self, host):
        self._host = host

    def run_kubectl(self, *arguments, stdin="", check=True):
        return self._host.run("kubectl", *arguments, stdin=stdin, check=check)

    def read_objects(self, namespace, kind):
        output = self.run_kubectl("get", kind, f"--namespace={namespace}", "--output=json").stdout
        return {item["metadata"]["name"]: item for item in json.loads(output)["items"]}

    def create_restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        items = [
            {"kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
        ]
        manifests = "".join(json.dumps({"apiVersion": "v1", **item}) for item in items)
        self.run_kubectl("create", "--filename=-", stdin=manifests)

    def apply(self, namespace, manifests, *flags, check=True):
        arguments = ("apply", f"--namespace={namespace}", "--filename=-", "--validate=strict")
        flags = ("--warnings-as-errors", *flags)
        return self.run_kubectl(*arguments, *flags, stdin=manifests, check=check)


def _write_credentials(directory, host):
    token = secrets.token_hex(16)
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    host.run("openssl", "genrsa", "-out", directory / "service-account.key", "2048")
    cluster = {"server": _SERVER_URL, "certificate-authority": f"{directory}/apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(config))


@contextlib.contextmanager
def start_control_plane(directory):
    """Starts etcd, the API server and the Job controller."""
    require_programs("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    environment = {"KUBECONFIG": f"{directory}/kubeconfig", "KUBECACHEDIR": f"{directory}/cache"}
    with IsolatedHost("control-plane", directory, environment) as host:
        _write_credentials(directory, host)
        host.start_daemon("etcd", "--data-dir=/run/etcd")
        host.start_daemon(
            "kube-apiserver",
            f"--etcd-servers={_ETCD_URL}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # It rejects a loopback address.
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--cert-dir={directory}",
            f"--token-auth-file={directory}/tokens.csv",
            f"--service-account-issuer={_SERVER_URL}",
            f"--service-account-key-file={directory}/service-account.key",
            f"--service-account-signing-key-file={directory}/service-account.key",
        )
        control_plane = ControlPlane(host)
        ready_arguments = ("get", "--raw=/readyz")
        poll_until(
            lambda: control_plane.run_kubectl(*ready_arguments, check=False).stdout == "ok", 90
        )
        host.start_daemon(
            "kube-controller-manager",
            f"--kubeconfig={directory}/kubeconfig",
            "--controllers=job-controller",
            "--leader-elect=false",
            "--secure-port=0",
        )
        yield control_plane
