"""What every transport takes and gives."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol, Self, TypeVar

from tpustack.errors import HostUnreachable, TpustackError
from tpustack.model import Host, Route
from tpustack.transport.session import LINK_TIMEOUT_SECONDS, Session

T = TypeVar("T")


class KeyRefused(HostUnreachable):
    pass


class Sessions(Protocol):
    """One session with the runner on each of some hosts. Opening them does not wait for the hosts."""

    all: list[Session]

    def let_go_of_others(self) -> None:
        """All but the first have joined its relay, and need no connection of their own."""

    def keep_for_next_run(self) -> None:
        """Keeps the first. Only for runners that hold nothing, and have no reply outstanding."""

    def close(self, *, wait: bool) -> None:
        """Waiting costs a round trip, and makes sure that the hosts have let go of their locks."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.close(wait=failure is not None)


class Visit(Protocol):
    """Connections for one-off work. They leave no process behind, and say why a host cannot be reached."""

    def each(
        self, work: Callable[[Session], T], hosts: Iterable[Host], *, patience: float | None = 60
    ) -> list[T | TpustackError]:
        """Each host's result, or its error. `patience` is how long a host may stay silent."""

    def close(self) -> None: ...


class Transport(Protocol):
    def learn(self, stem: Path, stack: str, stack_id: str, routes: list[Route]) -> list[str]:
        """Keeps what it needs in files named like `stem`, which is the slice's. Returns each host's alias."""

    def forget(self, stem: Path) -> None: ...

    def open(
        self, hosts: list[Host], timeout: float = LINK_TIMEOUT_SECONDS, *, resume: bool = False
    ) -> Sessions:
        """With `resume`, it takes over what the last run has kept. `all` is then that one session."""

    def visit(self) -> Visit: ...

    def shell_command(self, host: Host, script: str) -> list[str]:
        """Runs `script` there on a terminal, starting in the home folder."""

    def port_command(self, host: Host, port: int) -> list[str]:
        """Connects its own input and output to a port on the host's loopback."""

    def command_for_other_tools(self, host: Host) -> str:
        """Lets the user's own programs reach the host, and returns a command that opens a shell there."""
