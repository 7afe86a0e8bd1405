"""One command on the chosen hosts, from its start to each host's outcome."""

import os
from concurrent.futures import wait
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

from tpustack import parallel
from tpustack.config.workspace import Workspace
from tpustack.errors import BROKEN_PIPE_STATUS, TpustackError
from tpustack.model import Host
from tpustack.runs import keyboard
from tpustack.runs.environment import placement_variables
from tpustack.runs.output import Output
from tpustack.text import Write
from tpustack.transport.session import Session


@dataclass(frozen=True)
class Command:
    text: str
    cwd: str
    env: dict[str, str] = field(default_factory=dict)
    takes_tpu: bool = True
    reads_input: bool = False
    detach_as: str | None = None  # the name of its folder on the hosts


@dataclass(frozen=True)
class Outcome:
    host: Host
    status: int
    stopped_by: str | None = None  # "client" is us, and "signal" is someone on the host
    error: TpustackError | None = None

    def __str__(self) -> str:
        if self.error:
            return str(self.error)
        what = {None: f"exited with {self.status}", "client": "was stopped"}
        return f"{self.host.label.capitalize()} {what.get(self.stopped_by, 'was stopped on the host')}."

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and not self.stopped_by


class Run:
    """Starts the command. It is never retried."""

    def __init__(self, workspace: Workspace, sessions: list[Session], command: Command, write: Write) -> None:
        self._sessions, self._write = sessions, write
        self._patience = workspace.stop_grace + 10
        self._finished: list[Outcome] = []
        alone = len(sessions) == 1 and not command.detach_as
        stdin = alone and command.reads_input and keyboard.can_read()
        terminal = alone and os.isatty(1) and os.isatty(2) and (not stdin or os.isatty(0))
        self._keyboard = (
            keyboard.Keyboard(sessions[0], raw=terminal, give_up=self.ask_to_stop) if stdin else None
        )
        hosts = [session.host for session in sessions]
        for session in sessions:
            term = {"TERM": os.environ.get("TERM", "xterm")} if terminal else {}
            session.send(
                "run",
                command=command.text,
                cwd=command.cwd,
                env={**term, **placement_variables(hosts, session.host), **command.env},
                terminal=keyboard.terminal_size() if terminal else None,
                stdin=stdin,
                grace=workspace.stop_grace,
                detach=command.detach_as,
            )
        self._following = [parallel.start(self._follow, session) for session in sessions]

    @property
    def is_over(self) -> bool:
        return all(future.done() for future in self._following)

    def wait(self) -> list[Outcome]:
        """The outcomes in the order that they came. An interrupt stops the command before it is raised."""
        try:
            with self._keyboard.attached() if self._keyboard else nullcontext():
                for future in self._following:
                    future.result()
        except KeyboardInterrupt:
            self.stop()
            raise
        return self._finished

    def ask_to_stop(self) -> None:
        for session in self._sessions:
            session.send("stop")

    def await_end(self) -> bool:
        """Whether every host has confirmed that nothing is left."""
        wait(self._following, self._patience)
        return self.is_over and not any(outcome.error for outcome in self._finished)

    def stop(self) -> bool:
        self.ask_to_stop()
        return self.await_end()

    def _follow(self, session: Session) -> None:
        try:
            outcome = self._relay(session)
        except TpustackError as error:
            outcome = Outcome(session.host, error.exit_code, error=error)
        is_first_failure = not outcome.succeeded and all(each.succeeded for each in self._finished)
        self._finished.append(outcome)
        if is_first_failure and outcome.stopped_by != "client":
            self.ask_to_stop()  # the others would wait for the failed host for ever

    def _relay(self, session: Session) -> Outcome:
        output = Output(self._write, session.host.worker if len(self._sessions) > 1 else None)
        try:
            while (message := session.receive())["op"] != "exit":
                output.write(message["data"], message["op"])
            return Outcome(session.host, message["status"], message["stopped_by"])
        except BrokenPipeError:  # as in `execute ... | head`
            session.send("stop")
            while session.receive()["op"] != "exit":
                pass
            return Outcome(session.host, BROKEN_PIPE_STATUS)
        finally:
            with suppress(BrokenPipeError):
                output.finish()
