"""Ends what holds the TPU: your own run with `stop`, and anything at all with `unlock --force`."""

from collections.abc import Callable
from typing import Any

from tpustack import parallel
from tpustack.errors import TpuBusy
from tpustack.model import Host
from tpustack.runner.tpu_lock import describe
from tpustack.slices.selection import Selection
from tpustack.transport.session import Session

Holder = dict[str, Any]


def stop(selection: Selection) -> None:
    def stop_mine(session: Session, me: str, holders: list[Holder]) -> None:
        mine = [holder for holder in holders if holder.get("ours") and holder["user"] == me]
        if mine:
            _end(selection, session, mine)
            selection.report(f"Stopped `{mine[0]['command']}` on {session.host.label}.")
        elif holders:
            raise TpuBusy(
                f"Not a run of yours, on {session.host.label}: {describe(holders)}. "
                "`tpustack unlock --force` ends it."
            )
        else:
            selection.report(f"Nothing is running on {session.host.label}.")

    _on_each_host(selection, stop_mine)


def unlock(selection: Selection, *, force: bool) -> None:
    def free(session: Session, _: str, holders: list[Holder]) -> None:
        if holders and not force:
            raise TpuBusy(
                f"The TPU of {session.host.label} is in use: {describe(holders)}. --force ends that."
            )
        if holders:
            selection.report(f"Ending, on {session.host.label}: {describe(holders)}.")
            _end(selection, session, holders)
        cleared = " A stale libtpu lockfile was cleared." if session.ask("clear_stale_lockfile") else ""
        selection.report(f"The TPU of {session.host.label} is free.{cleared}")

    _on_each_host(selection, free)


def _end(selection: Selection, session: Session, holders: list[Holder]) -> None:
    session.ask("end", pids=[holder["pid"] for holder in holders], grace=selection.workspace.stop_grace)


def _on_each_host(selection: Selection, act: Callable[[Session, str, list[Holder]], None]) -> None:
    def attempt(hosts: list[Host]) -> None:
        with selection.transport.open(selection.chosen_or_all(hosts)) as sessions:
            found = dict(
                zip(
                    sessions.all,
                    parallel.results(lambda session: session.ask("holders"), sessions.all),
                    strict=True,
                )
            )
            parallel.results(
                lambda session: act(session, found[session]["me"], found[session]["holders"]), sessions.all
            )

    selection.reach(attempt, await_boot=False)
