"""The client's end of a session with the runner, over any pair of pipes."""

import json
import shlex
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from tpustack import parallel, runner
from tpustack.errors import HostUnreachable, TpuBusy, TpustackError
from tpustack.model import Host
from tpustack.paths import short_hash
from tpustack.runner.wire import Channel
from tpustack.text import Report

Message = dict[str, Any]

LINK_TIMEOUT_SECONDS = 30


class Pipes(Protocol):
    """To a process that runs `remote_command()`."""

    def read(self, size: int) -> bytes: ...

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...

    def why_closed(self) -> str: ...


@cache
def _packed_runner() -> tuple[bytes, str]:
    sources = {file.name: file.read_text() for file in sorted(Path(runner.__file__).parent.glob("*.py"))}
    bootstrap, text = sources.pop("bootstrap.py"), json.dumps(sources)
    packed = zlib.compress(text.encode(), 1)
    return packed, shlex.join(
        ["python3", "-I", "-S", "-X", "utf8", "-c", bootstrap, str(len(packed)), short_hash(text)]
    )


def remote_command() -> str:
    return "exec " + _packed_runner()[1]


class Session:
    def __init__(
        self,
        host: Host,
        pipes: Pipes,
        report: Report,
        timeout: float = LINK_TIMEOUT_SECONDS,
        *,
        resumed: bool = False,
    ) -> None:
        self.host = host
        self._pipes, self._report = pipes, report
        self._channel = Channel(pipes.read, pipes.write)
        self.on_fed: Callable[[], None] = lambda: None  # the command has read a piece of its input
        self._greeted = resumed
        self._closed = threading.Event()
        if not resumed:
            with suppress(OSError):
                pipes.write(_packed_runner()[0])
        self.send("hello", identity=host.identity, link_timeout=timeout)
        parallel.start(self._keep_alive, timeout / 5)

    def send(self, op: str, data: bytes = b"", /, **fields: Any) -> bool:
        """False if the other end is gone. `receive` then says why."""
        try:
            self._channel.send(op, data, **fields)
        except (OSError, ValueError, EOFError):
            return False
        return True

    def receive(self) -> Message:
        try:
            if not self._greeted:
                self._channel.skip_to_greeting()
                self._greeted = True
            while (message := self._channel.receive())["op"] in ("notice", "fed"):
                if message["op"] == "fed":
                    self.on_fed()
                else:
                    self._report(f"On {self.host.label}: {message['text']}.")
        except (OSError, ValueError, EOFError):
            what = "Lost the link to" if self._greeted else "Cannot reach"
            raise HostUnreachable(
                f"{what} {self.host.label}: {self._pipes.why_closed() or 'it closed'}"
            ) from None
        if message["op"] != "error":
            return message
        if message["kind"] == "busy":
            raise TpuBusy(f"The TPU of {self.host.label} is in use: {message['message']}.")
        kind = HostUnreachable if message["kind"] == "identity" else TpustackError
        raise kind(f"On {self.host.label}: {message['message']}")

    def ask(self, name: str, on_output: Callable[[bytes], object] | None = None, **arguments: Any) -> Any:
        """Calls a method of the runner's `Queries`."""
        self.send("query", name=name, arguments=arguments)
        while (message := self.receive())["op"] != "answer":
            assert on_output
            on_output(message["data"])
        return message["value"]

    def suspend(self, seconds: float) -> None:
        """Has the runner wait that long for another client."""
        self.send("hello", identity="", link_timeout=seconds)
        self._channel.stop_sending()

    def close(self) -> None:
        self._closed.set()
        self._pipes.close()

    def _keep_alive(self, interval: float) -> None:
        while not self._closed.wait(interval) and self.send("ping"):
            pass
