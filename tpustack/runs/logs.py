"""Shows or follows a log on some hosts."""

from contextlib import closing

from tpustack import clock, parallel
from tpustack.errors import ConfigError, HostUnreachable, TpustackError
from tpustack.model import Host, choose_workers, format_workers
from tpustack.runs import history, records
from tpustack.runs.output import Output
from tpustack.slices.selection import Selection
from tpustack.transport.base import Visit
from tpustack.transport.session import Session

SOURCES = ("run", "startup", "ray")


def show_logs(selection: Selection, source: str | None, lines: int, *, follow: bool) -> None:
    with closing(selection.transport.visit()) as visit:

        def attempt(everyone: list[Host]) -> list[Host]:
            """Only this is retried, so a log is never printed twice."""
            parallel.unless_failed(
                visit.each(lambda session: session.ask("boot"), selection.chosen(everyone))
            )
            return everyone

        everyone = selection.reach(attempt, await_boot=False)
        if _show(selection, visit, selection.chosen(everyone), source=source, lines=lines, follow=follow):
            history.read_from(selection, visit, everyone)  # so that `heal --resume` knows that it has ended


def show_run(selection: Selection, run_id: str, lines: int, *, follow: bool) -> int:
    """With `follow`, returns the run's exit status."""
    with closing(selection.transport.visit()) as visit:
        everyone, found = selection.reach(
            lambda hosts: (hosts, history.read_from(selection, visit, hosts)), await_boot=False
        )
        record, group = history.find(found, run_id), everyone[0].group
        workers = [each.worker for each in record.workers]
        wanted = choose_workers(selection.worker or selection.workspace.worker or "0", group)
        if not (shown := sorted({*wanted} & {*workers})) and selection.worker:
            raise ConfigError(f"Run {record.id} was on worker {format_workers(workers)} only.")
        hosts = [everyone[each] for each in shown or workers[:1]]
        try:
            _show(selection, visit, hosts, source="run", lines=lines, follow=follow, run=record.id)
            for _ in clock.attempts(float("inf"), longest_pause=5) if follow else ():
                record = history.find(history.read_from(selection, visit, everyone), record.id)
                if record.state != records.RUNNING:
                    return _status_of(selection, record, everyone[0])
        except HostUnreachable:
            selection.directory.raise_if_lost(group)
            raise
    return 0


def _status_of(selection: Selection, record: records.RunRecord, first: Host) -> int:
    if record.status is None:
        lost = format_workers([each.worker for each in record.workers if each.state == records.LOST])
        raise HostUnreachable(f"Run {record.id} was lost" + (f" on worker {lost}." if lost else "."))
    if record.status:
        selection.directory.raise_if_lost(first.group)
        what = "was stopped" if record.state == records.STOPPED else "failed"
        selection.report(f"Run {record.id} {what}, with status {record.status}.")
    return record.status


def _show(selection: Selection, visit: Visit, hosts: list[Host], **query: object) -> bool:
    """Returns whether the log is that of a run which has ended."""

    def show(session: Session) -> bool:
        host = session.host
        output = Output(selection.write, host.worker if len(hosts) > 1 else None)
        answer = session.ask("logs", output.write, **query)
        output.finish()
        if not answer["found"] and "run" in query:
            raise TpustackError(
                f"You have no log of run {query['run']} on {host.label}. It is someone else's run, "
                "its log has been dropped, or the host has been replaced."
            )
        if not answer["found"]:
            raise TpustackError(f"There is no {answer['source']} log on {host.label} yet.")
        if answer["status"] is not None:
            selection.report(f"The run on {host.label} exited with {answer['status']}.")
        return answer["status"] is not None

    return any(parallel.unless_failed(visit.each(show, hosts, patience=None)))
