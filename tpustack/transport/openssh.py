"""Multiplexed OpenSSH, for the inner loop: its connections outlive one command."""

import io
import os
import select
import subprocess
import time
from contextlib import suppress
from functools import partial
from typing import IO, Any

from tpustack import programs
from tpustack.errors import HostUnreachable
from tpustack.model import Host
from tpustack.paths import short_hash
from tpustack.runner.wire import is_ready, write_all
from tpustack.text import Report
from tpustack.transport import idle_sessions, ssh_config
from tpustack.transport.base import Sessions
from tpustack.transport.session import LINK_TIMEOUT_SECONDS, PROMPT_SECONDS, Session, remote_command

_CONNECTING_SECONDS = 60
_SECONDS_PER_HOST = 0.25  # on top, since their connections all share the first one


def ssh_command(*arguments: str) -> list[str]:
    return ["ssh", "-F", str(ssh_config.path()), *arguments]


class FilePipes:
    """To an ssh that this process, or an earlier one, has started."""

    def __init__(self, stdin: IO[bytes], stdout: IO[bytes], errors: IO[bytes]) -> None:
        self._stdin, self._stdout, self._errors = stdin, stdout, errors

    @classmethod
    def inherit(cls, descriptors: list[int]) -> "FilePipes":
        return cls(*(io.FileIO(each, mode) for each, mode in zip(descriptors, "wrr", strict=True)))

    @property
    def descriptors(self) -> list[int]:
        return [file.fileno() for file in (self._stdin, self._stdout, self._errors)]

    def is_readable(self, seconds: float) -> bool:
        return is_ready(self._stdout.fileno(), seconds)

    def read(self, size: int) -> bytes:
        return os.read(self._stdout.fileno(), size)

    def write(self, data: bytes) -> None:
        write_all(self._stdin.fileno(), data)

    def close(self) -> None:
        self._stdin.close()

    def wait(self, seconds: float) -> None:
        hang_up = select.poll()
        hang_up.register(self._stdout, 0)
        hang_up.poll(seconds * 1000)

    def why_closed(self) -> str:
        printed = os.pread(self._errors.fileno(), 65536, 0).decode(errors="replace")
        return " ".join([line.strip() for line in printed.splitlines() if line.strip()][-4:])


class ProcessPipes(FilePipes):
    def __init__(self, command: list[str], **options: Any) -> None:
        # A file, because a master's proxy would hold a pipe open. Its own session, so that Ctrl-C comes
        # to us alone and the link is still there to stop the command.
        import tempfile

        errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = programs.start(
            *command, stdin=subprocess.PIPE, stderr=errors, bufsize=0, start_new_session=True, **options
        )
        assert self.process.stdin and self.process.stdout
        super().__init__(self.process.stdin, self.process.stdout, errors)

    def wait(self, seconds: float) -> None:
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def why_closed(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        return super().why_closed()


class OpenSshSessions(Sessions):
    def __init__(
        self, hosts: list[Host], report: Report, timeout: float, options: list[str], *, resume: bool
    ) -> None:
        self._forwards_agent = bool(options)  # which lasts as long as the connection, and must not outlast it
        self._key = short_hash(
            [(host.alias, host.address, host.identity) for host in hosts], timeout, remote_command()
        )
        idle = idle_sessions.take(self._key) if resume and not self._forwards_agent else []
        jump = hosts[0].first or hosts[0]
        if idle:
            self._pipes, is_warm = [FilePipes.inherit(idle)], True
        else:
            is_warm = _has_master(jump)
            if len(hosts) > 1 and not is_warm:
                _open_master(jump)
            self._pipes = [
                ProcessPipes(ssh_command(*options, "-T", host.alias, remote_command())) for host in hosts
            ]
        seconds = PROMPT_SECONDS if is_warm and not self._forwards_agent else _CONNECTING_SECONDS
        connect = partial(
            Session,
            report=report,
            timeout=timeout,
            first_answer=seconds + _SECONDS_PER_HOST * (len(self._pipes) - 1),
            resumed=bool(idle),
            on_silence=lambda: ssh_config.forget_masters(jump.alias),
        )
        self.all = [connect(host, pipes) for host, pipes in zip(hosts, self._pipes, strict=False)]

    def let_go_of_others(self) -> None:
        for session in () if self._forwards_agent else self.all[1:]:
            session.close()

    def keep_for_next_run(self) -> None:
        if not self._forwards_agent:
            self.all[0].suspend(idle_sessions.KEPT_SECONDS + LINK_TIMEOUT_SECONDS)
            idle_sessions.keep(self._key, self._pipes[0].descriptors)

    def close(self, *, wait: bool) -> None:
        for session in self.all:
            session.close()
        deadline = time.monotonic() + 2
        for pipes in self._pipes if wait else ():
            pipes.wait(max(deadline - time.monotonic(), 0))


def _has_master(host: Host) -> bool:
    asking = ProcessPipes(ssh_command("-O", "check", host.alias))
    if not asking.is_readable(PROMPT_SECONDS):  # its output ends when it does
        asking.process.kill()
        ssh_config.forget_masters(host.alias)
    return not asking.process.wait()


def _open_master(jump: Host) -> None:
    """First, or every session would make its own connection to the jump host, and sshd would drop some."""
    opening = ProcessPipes(ssh_command(jump.alias, "true"))
    opening.close()
    if opening.process.wait():
        raise HostUnreachable(f"Cannot reach {jump.label}: {opening.why_closed()}")
