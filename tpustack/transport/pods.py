"""`kubectl exec` as a transport. It needs nothing in the image but `python3` and `bash`."""

import getpass
import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tpustack import names, parallel
from tpustack.errors import TpustackError
from tpustack.model import Head, Host, Route
from tpustack.runner.layout import USER_VARIABLE
from tpustack.text import Report
from tpustack.transport.base import Sessions, Visit
from tpustack.transport.kubectl import Kubectl
from tpustack.transport.processes import ProcessSessions
from tpustack.transport.session import LINK_TIMEOUT_SECONDS, Session, remote_command

T = TypeVar("T")

# `kubectl port-forward` cannot use its own input and output.
_CONNECT_TO_PORT = """
import os, socket, sys, threading
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
def send():
    for data in iter(lambda: os.read(0, 65536), b""):
        connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)
threading.Thread(target=send, daemon=True).start()
for data in iter(lambda: connection.recv(65536), b""):
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
"""


@dataclass(frozen=True)
class KubectlTransport:
    report: Report
    kubeconfig: Path

    def learn(self, stem: Path, stack: str, stack_id: str, routes: list[Route]) -> list[str]:
        return [route.pod for route in routes]

    def forget(self, stem: Path) -> None:
        """It keeps no file for a slice."""

    def open(
        self, hosts: list[Host], timeout: float = LINK_TIMEOUT_SECONDS, *, resume: bool = False
    ) -> Sessions:
        # Everyone is the image's one user there, so the runner is told whose session this is.
        script = f"export {USER_VARIABLE}={names.valid_name(getpass.getuser())}; {remote_command()}"
        commands = {host: self._exec(host, "sh", "-c", script) for host in hosts}
        return ProcessSessions(commands, self.report, timeout, resume=resume)

    def visit(self) -> Visit:
        return _Visit(self)

    def shell_command(self, host: Host, script: str) -> list[str]:
        return self._exec(host, "sh", "-c", f"cd; {script}", terminal=os.isatty(0))

    def port_command(self, host: Host, port: int) -> list[str]:
        return self._exec(host, "python3", "-I", "-S", "-c", _CONNECT_TO_PORT, str(port))

    def command_for_other_tools(self, host: Host) -> str:
        return shlex.join(self._exec(host, "bash", terminal=True))

    def _exec(self, host: Host, *command: str, terminal: bool = False) -> list[str]:
        container = "ray-head" if isinstance(host.group, Head) else "ray-worker"
        options = ["-it" if terminal else "-i", "-c", container]
        return Kubectl(self.kubeconfig).command("exec", *options, host.alias, "--", *command)


@dataclass(frozen=True)
class _Visit:
    transport: KubectlTransport

    def each(
        self, work: Callable[[Session], T], hosts: Iterable[Host], *, patience: float | None = 60
    ) -> list[T | TpustackError]:
        """These sessions ping, so one that waits for a quiet log is never silent."""

        def on(host: Host) -> T:
            with self.transport.open([host], patience or LINK_TIMEOUT_SECONDS) as sessions:
                return work(sessions.all[0])

        return parallel.outcomes(on, hosts)

    def close(self) -> None:
        """Each session has closed its own connection."""
