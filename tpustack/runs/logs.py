"""Shows or follows a log on some hosts."""

from contextlib import closing
from typing import Any

from tpustack import parallel
from tpustack.errors import TpustackError
from tpustack.model import Host
from tpustack.runs.output import Output
from tpustack.slices.selection import Selection
from tpustack.transport.session import Session

SOURCES = ("run", "startup", "ray")


def show_logs(selection: Selection, source: str | None, lines: int, *, follow: bool) -> None:
    def attempt(everyone: list[Host]) -> list[Any]:
        hosts = selection.chosen(everyone)

        def show(session: Session) -> None:
            output = Output(selection.write, session.host.worker if len(hosts) > 1 else None)
            answer = session.ask("logs", output.write, source=source, lines=lines, follow=follow)
            output.finish()
            if not answer["found"]:
                raise TpustackError(f"There is no {answer['source']} log on {session.host.label} yet.")
            if answer["status"] is not None:
                selection.report(f"The run on {session.host.label} exited with {answer['status']}.")

        with closing(selection.transport.visit()) as visit:
            # A cached address is checked first, so that a retry never prints a log twice.
            parallel.unless_failed(visit.each(lambda session: session.ask("boot"), hosts))
            return visit.each(show, hosts, patience=None)

    parallel.unless_failed(selection.reach(attempt, await_boot=False))
