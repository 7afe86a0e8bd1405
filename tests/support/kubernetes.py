"""A real kube-apiserver on loopback, with no nodes, and KubeRay's real operator."""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.google_project import STAND_INS
from tests.support.tools import eventually, require

TOOLS = Path(sys.prefix) / "kubernetes"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Kubernetes:
    service_range = "127.77.0.0/16"
    controllers = "garbagecollector,serviceaccount,namespace"

    def __init__(self, folder):
        require(TOOLS.exists(), "the Kubernetes tools that `make test` installs")
        self.folder, self.token, self.address = folder, secrets.token_hex(), f"127.0.0.1:{free_port()}"
        self.config = folder / "kubeconfig"
        self._processes = []

    def __enter__(self):
        etcd, peers = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self._start(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            "--unsafe-no-fsync",
        )
        key = self.folder / "accounts.key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-m", "PEM", "-N", "", "-f", key], check=True)
        (self.folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--cert-dir={self.folder}",
            f"--secure-port={self.address.partition(':')[2]}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--service-cluster-ip-range={self.service_range}",
            "--authorization-mode=RBAC",
            "--kubelet-preferred-address-types=InternalIP",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=https://localhost",
            f"--token-auth-file={self.folder}/tokens",
        )
        eventually((self.folder / "apiserver.key").exists)
        self.certificate = base64.b64encode((self.folder / "apiserver.crt").read_bytes()).decode()
        cluster = {"server": f"https://{self.address}", "certificate-authority-data": self.certificate}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.config.write_text(json.dumps(config))
        eventually(lambda: self.kubectl("get", "--raw=/readyz", check=False).returncode == 0)
        options = (f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0")
        authority = f"--root-ca-file={self.folder}/apiserver.crt"
        self._start("kube-controller-manager", f"--controllers={self.controllers}", authority, *options)
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    @property
    def env(self):
        """For the stand-ins."""
        return {
            "STAND_IN_CONTROL_PLANE": f"{self.address} {self.certificate}",
            "STAND_IN_KUBERNETES_TOKEN": self.token,
            "PATH": f"{STAND_INS}:{TOOLS}:{os.environ['PATH']}",
        }

    def install_crds(self, version):
        self.kubectl("apply", "--server-side", f"--filename={TOOLS}/crds-{version}/")
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def start_operator(self):
        addresses = ("--metrics-addr=127.0.0.1:0", "--health-probe-bind-address=127.0.0.1:0")
        self._start(
            "ray-operator", f"--kubeconfig={self.config}", "--enable-leader-election=false", *addresses
        )

    def kubectl(self, *arguments, stdin=None, check=True):
        command = [TOOLS / "kubectl", f"--kubeconfig={self.config}", *arguments]
        result = subprocess.run(command, input=json.dumps(stdin), capture_output=True, text=True)
        assert not (check and result.returncode), result.stderr
        return result

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "--output=json").stdout)
        return found.get("items", found)

    def set_status(self, pod, condition):
        """What the scheduler and the kubelet would report."""
        status = {
            "phase": "Running" if condition["status"] == "True" else "Pending",
            "conditions": [condition],
        }
        self.kubectl("patch", "pod", pod, "--subresource=status", f"--patch={json.dumps({'status': status})}")

    def _command(self, tool):
        return [TOOLS / tool]

    def _start(self, tool, *arguments):
        with (self.folder / f"{tool}.log").open("w") as log:
            self._processes.append(
                subprocess.Popen([*self._command(tool), *arguments], stdout=log, stderr=log)
            )
