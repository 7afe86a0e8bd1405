"""One command, and everything that it forks."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import termios
import threading
import time

from . import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MARK = b"\0tpustack\0"
_DRAINING_LOOKS, _SECONDS_BETWEEN_LOOKS = 100, 0.005


class LoginEnvironment:
    """Asks a login shell for its variables in the background.

    The command then starts without one, so a profile cannot print into its output or undo its variables.
    """

    def __init__(self) -> None:
        script = r"printf '\0tpustack\0'; env -0; printf '\0tpustack\0'"
        theirs, ours = os.pipe()
        os.write(ours, script.encode() + b"\n")  # for the shell of a profile that ends in `exec zsh`
        os.close(ours)
        self._shell = subprocess.Popen(
            ["bash", "-lc", script],
            stdin=theirs,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        os.close(theirs)
        self._variables: dict[str, str] = {}

    def get(self) -> dict[str, str]:
        if not self._variables:
            assert self._shell.stdout
            output = b""
            while output.count(_MARK) < 2:  # a daemon that the profile started may keep the pipe open
                chunk = os.read(self._shell.stdout.fileno(), 65536)
                if not chunk:
                    break
                output += chunk
            self._shell.wait()
            listing = os.fsdecode(output.partition(_MARK)[2].partition(_MARK)[0])
            pairs = [entry.split("=", 1) for entry in listing.split("\0") if "=" in entry]
            self._variables = {name: value for name, value in pairs} or dict(os.environ)  # noqa: C416
        return self._variables


class Job:
    """For a process that has become a subreaper."""

    def __init__(
        self, request: dict[str, Any], mark: str, streams: tuple[int, int, int], inherited: list[int]
    ) -> None:
        """`inherited` holds the TPU lock, so it stays taken even if this process is killed."""
        os.makedirs(request["cwd"], exist_ok=True)
        self._grace = request["grace"]
        self._kill_at: float | None = None
        self._exited = threading.Event()
        self._gone = threading.Event()
        self._is_stopping = False
        self.stopped_by: str | None = None
        self._process = subprocess.Popen(
            ["bash", "-c", request["record"]["command"]],
            cwd=request["cwd"],
            env={**request["env"], processes.MARK: mark},
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=inherited,
            start_new_session=True,
            preexec_fn=_take_terminal if os.isatty(streams[1]) else None,
        )

    def wait(self, is_output_backed_up: Callable[[], bool]) -> int:
        """The status as a shell gives it. Whatever outlives the command is ended first."""
        pid, status = os.waitpid(-1, 0)
        while pid != self._process.pid:
            pid, status = os.waitpid(-1, 0)
        code = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        self._process.returncode = code
        self._exited.set()
        looks = 0  # a `tee` may still be passing output on, at the pace of whoever reads it
        while looks < _DRAINING_LOOKS and not self._is_stopping and processes.reap_children():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            looks += not is_output_backed_up()
        if processes.reap_children():
            processes.outwait_descendants(self._ask_to_end())
        self._gone.set()
        return code

    def stop(self, by: str) -> None:
        """Returns once everything is gone. Another thread must be in `wait`."""
        self._is_stopping = True
        if not self._exited.is_set():
            self.stopped_by = self.stopped_by or by
            if not self._exited.wait(self._ask_to_end() - time.monotonic()):
                processes.signal_descendants(signal.SIGKILL)
        self._gone.wait()

    def _ask_to_end(self) -> float:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self._grace
            processes.signal_descendants(signal.SIGTERM)
        return self._kill_at


def _take_terminal() -> None:
    fcntl.ioctl(1, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell's exit would end a `tee` before it has finished
