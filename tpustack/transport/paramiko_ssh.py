"""paramiko, for one-off work on every host: one tunnel, and errors that can be told apart."""

import logging
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import lru_cache
from typing import Any, TypeVar

import paramiko

from tpustack import parallel, paths
from tpustack.errors import HostUnreachable, TpustackError
from tpustack.model import Host
from tpustack.text import Report
from tpustack.transport import ssh_config
from tpustack.transport.base import KeyRefused
from tpustack.transport.processes import ProcessPipes
from tpustack.transport.session import LINK_TIMEOUT_SECONDS, Session, remote_command
from tpustack.waits import waiting_for

T = TypeVar("T")

TIMEOUT_SECONDS = 30
_FAILURES = (paramiko.SSHException, OSError, EOFError)

logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _ChannelPipes:
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel

    def is_readable(self, seconds: float) -> bool:
        return True  # `read` has the channel's own timeout

    def read(self, size: int) -> bytes:
        return self._channel.recv(size)

    def write(self, data: bytes) -> None:
        self._channel.sendall(data)

    def close(self) -> None:
        try:
            self._channel.close()
        except _FAILURES:
            return

    def why_closed(self) -> str:
        ready = self._channel.recv_stderr_ready()
        return self._channel.recv_stderr(4096).decode(errors="replace").strip() if ready else "no answer"


class _Tunnel(ProcessPipes):
    """As much of a socket as paramiko needs.

    Two pipes, not one socket: gcloud makes its input non-blocking, and ends at a write that would block.
    """

    _closed, _timeout = False, 0.1

    def settimeout(self, seconds: float) -> None:
        self._timeout = seconds

    def recv(self, size: int) -> bytes:
        if not self.is_readable(self._timeout):
            raise TimeoutError
        return self.read(size)

    def send(self, data: bytes) -> int:
        try:
            self.write(data)
        except ValueError:  # it is closed
            raise EOFError from None
        return len(data)


class ParamikoVisit:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._transports: dict[str, paramiko.Transport] = {}
        self._tunnels: list[ProcessPipes] = []
        self._handshakes = threading.Semaphore(16)

    def close(self) -> None:
        for transport in reversed(self._transports.values()):
            transport.close()
        for tunnel in self._tunnels:
            tunnel.process.terminate()
            tunnel.wait(2)

    def each(
        self, work: Callable[[Session], T], hosts: Iterable[Host], *, patience: float | None = 60
    ) -> list[T | TpustackError]:
        hosts = list(hosts)
        try:
            for host in hosts[:1]:
                self._transport(host.first or host)
        except TpustackError as error:
            return [error] * len(hosts)

        def on(host: Host) -> T:
            try:
                channel = self._transport(host).open_session(timeout=TIMEOUT_SECONDS)
                channel.settimeout(patience or LINK_TIMEOUT_SECONDS)
                channel.exec_command(remote_command())
            except _FAILURES as error:
                raise HostUnreachable(f"Cannot reach {host.label}: {error}") from None
            pinged = None if patience else LINK_TIMEOUT_SECONDS  # so that an endless wait notices a dead link
            pipes = _ChannelPipes(channel)
            with closing(
                Session(host, pipes, self._report, LINK_TIMEOUT_SECONDS, first_answer=pinged)
            ) as session:
                return work(session)

        return parallel.outcomes(on, hosts)

    def _transport(self, host: Host) -> paramiko.Transport:
        known = self._transports.get(host.alias)
        if known and known.is_active():
            return known
        options = _parse(ssh_config.path().read_text()).lookup(host.alias)
        tunnel = transport = None
        try:
            with waiting_for(f"a connection to {host.label}"), self._handshakes:
                connection, tunnel = self._connect(options)
                transport = paramiko.Transport(connection)
                transport.banner_timeout = transport.auth_timeout = TIMEOUT_SECONDS
                transport.start_client(timeout=TIMEOUT_SECONDS)
                _authenticate(transport, host, options)
        except (*_FAILURES, HostUnreachable) as error:
            if transport:
                transport.close()
            if isinstance(error, HostUnreachable):
                raise
            reason = (tunnel and tunnel.why_closed()) or str(error) or "timed out"
            raise HostUnreachable(f"Cannot reach {host.label}: {reason}") from None
        transport.set_keepalive(10)
        self._transports[host.alias] = transport
        return transport

    def _connect(self, options: paramiko.SSHConfigDict) -> tuple[Any, ProcessPipes | None]:
        """paramiko does not act on ProxyJump, and its ProxyCommand drops the command's errors."""
        address = (options["hostname"], int(options["port"]))
        if jump := options.get("proxyjump"):
            through = self._transports[jump]
            return through.open_channel("direct-tcpip", address, ("", 0), timeout=TIMEOUT_SECONDS), None
        if command := options.get("proxycommand"):
            self._tunnels.append(tunnel := _Tunnel(["sh", "-c", f"exec {command}"]))
            return tunnel, tunnel
        connection = socket.create_connection(address, TIMEOUT_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection, None


@lru_cache(maxsize=1)
def _parse(config: str) -> paramiko.SSHConfig:
    return paramiko.SSHConfig.from_text(config)


def _authenticate(transport: paramiko.Transport, host: Host, options: paramiko.SSHConfigDict) -> None:
    pinned = paramiko.HostKeys(options["userknownhostsfile"].replace("%%", "%"))
    if not pinned.check(options["hostkeyalias"], transport.get_remote_server_key()):
        raise HostUnreachable(f"The host key of {host.label} is not the one that the cloud has published.")
    try:
        transport.auth_publickey(options["user"], paramiko.Ed25519Key(filename=str(paths.client_key())))
    except paramiko.AuthenticationException:
        raise KeyRefused(
            f"Your key was refused for {options['user']} on {host.label}. If an organization policy forces "
            "OS Login, set `tpustack:osLogin: true` and ask for roles/compute.osAdminLogin."
        ) from None
