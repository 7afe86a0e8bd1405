"""Starts or restarts Ray on the head or on slices."""

from contextlib import closing

from tpustack import parallel
from tpustack.errors import TpustackError
from tpustack.model import Host, HostGroup
from tpustack.slices.health import require_ready
from tpustack.slices.selection import Selection
from tpustack.text import count
from tpustack.transport.session import Session


def start_ray(selection: Selection, groups: list[HostGroup], *, restart: bool, timeout: float) -> None:
    """Reruns the startup script, which restarts Ray only if it is down or its settings have changed."""

    def rerun(session: Session) -> None:
        session.ask("rerun_startup_script", restart_ray=restart)

    def attempt(everyone: list[Host]) -> None:
        hosts = selection.chosen_or_all(everyone)
        selection.report(
            f"Running the startup script on {count(len(hosts), 'host')} of {hosts[0].group.name}."
        )
        with closing(selection.transport_to(hosts[0].group).visit()) as visit:
            parallel.unless_failed(visit.each(rerun, hosts, patience=None))

    directory = selection.directory
    outcomes = parallel.outcomes(lambda group: directory.reach(group.name, attempt, await_boot=False), groups)
    reached = [
        group for group, its in zip(groups, outcomes, strict=True) if not isinstance(its, TpustackError)
    ]
    with directory.inspector(reached) as inspector:
        healths = inspector.wait(timeout)
    require_ready(healths)
    parallel.unless_failed(outcomes)
