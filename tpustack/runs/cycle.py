"""The edit-run cycle: lock, sync, run. Every host agrees before any host changes."""

from collections.abc import Sequence

from tpustack import parallel
from tpustack.clock import format_duration
from tpustack.errors import HostUnreachable, TpuBusy
from tpustack.model import Host, HostGroup, Slice
from tpustack.runs.plan import Plan
from tpustack.runs.run import Command, Outcome, Run
from tpustack.runs.snapshot import Snapshot
from tpustack.runs.sync import Syncer, introduce
from tpustack.slices.selection import Selection
from tpustack.transport.base import Sessions
from tpustack.transport.session import Message, Session

_KILLED_STATUSES = (128 + 9, 128 + 15)
_NEAR_DEADLINE_SECONDS = 1800


def begin(
    sessions: Sessions, folder: str | None, command: Command | None = None, chosen: Sequence[Host] = ()
) -> None:
    """Has the `chosen` hosts take the TPU, and all look at `folder`. `agree` collects their replies."""
    for session in sessions.all:
        mine = command if session.host in chosen else None
        session.send("begin", folder=folder, command=mine and mine.text, lock=bool(mine and mine.takes_tpu))


def agree(sessions: Sessions) -> dict[Session, Message]:
    """Raises unless every host is ready. Closing the sessions then frees the hosts that were."""
    try:
        return dict(zip(sessions.all, parallel.results(Session.receive, sessions.all), strict=True))
    except TpuBusy as busy:
        advice = "Wait for it, or end it with `tpustack stop` (yours) or `tpustack unlock`."
        raise TpuBusy(f"{busy}\n{advice}") from None


def bring_in_step(
    sessions: Sessions, syncer: Syncer, snapshot: Snapshot, *, dry: bool = False, run_follows: bool = False
) -> dict[Session, Plan]:
    replies = agree(sessions)
    plans = syncer.plan(snapshot, replies)
    if not dry:
        due = {each: plan for each, plan in plans.items() if not syncer.is_in_step(snapshot, replies[each])}
        # A lone host's run can queue behind its sync. Of several, none may start before all are done.
        syncer.apply(snapshot, due, confirm=not run_follows or len(sessions.all) > 1)
    return plans


def sync(selection: Selection, *, dry: bool = False, force: bool = False) -> dict[Host, Plan]:
    workspace = selection.workspace

    def attempt(hosts: list[Host]) -> dict[Host, Plan]:
        with selection.transport.open(selection.chosen_or_all(hosts), workspace.link_timeout) as sessions:
            introduce(workspace, sessions, take_over=force)
            begin(sessions, workspace.remote_dir)
            syncer = Syncer(workspace, selection.report, force=force)
            plans = bring_in_step(sessions, syncer, syncer.scanner.scan(), dry=dry)
        return {session.host: plan for session, plan in plans.items()}

    return selection.reach(attempt)


def execute(selection: Selection, command: Command, *, with_sync: bool = True) -> int:
    """Returns the command's exit status. Raises if the link or the slice was lost instead."""
    workspace = selection.workspace

    def attempt(hosts: list[Host]) -> tuple[Sessions, list[Host]]:
        chosen = selection.chosen(hosts)
        sessions = selection.transport.open(
            hosts if with_sync else chosen, workspace.link_timeout, resume=True
        )
        try:
            introduce(workspace, sessions)
            begin(sessions, workspace.remote_dir if with_sync else None, command, chosen)
            if with_sync:
                # It scans while the hosts start up and look at their own files.
                syncer = Syncer(workspace, selection.report)
                bring_in_step(sessions, syncer, syncer.scanner.scan(), run_follows=True)
            else:
                agree(sessions)
        except BaseException:
            sessions.close(wait=True)
            raise
        return sessions, chosen

    sessions, chosen = selection.reach(attempt)
    with sessions:
        hint_at_other_hosts(selection, chosen[0].group)
        outcomes = start(selection, sessions, chosen, command).wait()
        # A detached run is its runner's child, which a later run would take for its own.
        if not (command.detach_as or any(each.error or each.stopped_by for each in outcomes)):
            sessions.keep_for_next_run()
        return conclude(selection, outcomes)


def start(selection: Selection, sessions: Sessions, chosen: list[Host], command: Command) -> Run:
    _warn_of_deadline(selection, chosen[0].group)
    running = [session for session in sessions.all if session.host in chosen]
    return Run(selection.workspace, running, command, selection.write)


def hint_at_other_hosts(selection: Selection, group: HostGroup) -> None:
    if not (selection.worker or selection.workspace.worker) and group.host_count > 1:
        selection.report(
            f"Running on worker 0 alone. {group.name} has {group.host_count} hosts: see --worker all."
        )


def _warn_of_deadline(selection: Selection, group: HostGroup) -> None:
    if isinstance(group, Slice) and group.allocation_id:
        known = selection.stack.known
        deadline = known.read().get(group.name, group).deadline  # `extend` may have moved it
        if deadline and (left := deadline - known.now()) < _NEAR_DEADLINE_SECONDS:
            fate = selection.directory.tenure(group).at_deadline
            selection.report(
                f"warning: {group.name} {fate} in {format_duration(left)}. `tpustack extend` moves that."
            )


def conclude(selection: Selection, outcomes: list[Outcome]) -> int:
    """The status of the first host to fail."""
    failures = [outcome for outcome in outcomes if not outcome.succeeded]
    if not failures:
        return 0
    first = failures[0]
    if len(outcomes) > 1 or (first.stopped_by and not first.error):
        for outcome in sorted(outcomes, key=lambda each: each.host.worker):
            selection.report(str(outcome))
    lost_links = [each.error for each in failures if isinstance(each.error, HostUnreachable)]
    # A host that is being preempted kills its processes before its link goes.
    if lost_links or (first.status in _KILLED_STATUSES and first.stopped_by != "client"):
        selection.directory.raise_if_lost(first.host.group)
    if isinstance(first.error, HostUnreachable):
        raise HostUnreachable(
            f"{first.error}\nThe command's outcome is unknown. It was not run again, and the host stops it "
            f"within {selection.workspace.link_timeout} s. A run with --detach outlives its link."
        )
    if first.error:
        raise first.error
    return first.status or 1
