"""Reruns a command whenever git's view of the workspace changes."""

import threading
import time
from pathlib import Path
from typing import NoReturn

import watchfiles

from tpustack import parallel
from tpustack.errors import ConfigError, HostUnreachable, SliceLost, TpustackError
from tpustack.model import Host
from tpustack.runs import cycle
from tpustack.runs.run import Command, Run
from tpustack.runs.snapshot import Snapshot
from tpustack.runs.sync import Syncer, introduce
from tpustack.slices.selection import Selection
from tpustack.text import without_repeats
from tpustack.transport.base import Sessions

QUIET_SECONDS = 0.04  # saves closer together than this are one burst
LONGEST_BURST_SECONDS = 1  # so that a log that never rests cannot hold a save back
RETRY_SECONDS = 2


class Saves:
    """One pending signal: a save during a sync or a stop causes one more look."""

    def __init__(self, root: Path) -> None:
        self._pending = threading.Event()
        self._closed = threading.Event()
        watching = threading.Event()
        self._watcher = parallel.start(self._watch, root, watching)
        self._watcher.add_done_callback(lambda _: watching.set())
        watching.wait()

    def wait(self, timeout: float) -> bool:
        if self._watcher.done():
            raise ConfigError(
                f"Cannot watch the workspace: {self._watcher.exception()}. Raise the system's limit on "
                "watches, or set WATCHFILES_FORCE_POLLING=true."
            )
        if not self._pending.wait(timeout):
            return False
        deadline = time.monotonic() + LONGEST_BURST_SECONDS
        self._pending.clear()
        while time.monotonic() < deadline and self._pending.wait(QUIET_SECONDS):
            self._pending.clear()
        return True

    def close(self) -> None:
        self._closed.set()
        self._watcher.exception()

    def _watch(self, root: Path, watching: threading.Event) -> None:
        for changes in watchfiles.watch(
            root,
            watch_filter=lambda _, path: "/.git/" not in path or path.endswith(("/index", "/exclude")),
            debounce=10,
            step=5,
            stop_event=self._closed,
            rust_timeout=50,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            watching.set()
            if changes:
                self._pending.set()


class Watcher:
    def __init__(self, selection: Selection, command: Command) -> None:
        self._selection = selection
        self._command = command
        self._syncer: Syncer | None = None
        self._sessions: Sessions | None = None
        self._run: Run | None = None
        self._ran: str | None = None  # the snapshot that was last started; None means that a run is due
        self._complain = without_repeats(self._selection.report)

    def watch(self) -> NoReturn:
        saves = Saves(self._selection.workspace.root)
        try:
            self._restart(None)
            assert self._sessions
            cycle.hint_at_other_hosts(self._selection, self._sessions.all[0].host.group)
            while True:
                saved = saves.wait(0.1 if self._ran else RETRY_SECONDS)
                try:
                    self._step(saved)
                except (ConfigError, SliceLost):
                    raise
                except TpustackError as error:
                    self._complain(f"{error}\nStill watching, and trying again.")
                    self._disconnect()
                    self._ran = None
        finally:
            self._disconnect()
            saves.close()

    def _step(self, saved: bool) -> None:
        assert self._syncer
        if saved or not self._ran:
            snapshot = self._syncer.scanner.scan()
            if snapshot.id != self._ran:
                self._restart(snapshot)
        if self._run and self._run.is_over and self._sessions:
            run, self._run = self._run, None
            status = cycle.conclude(self._selection, run.wait())
            self._selection.report(f"Exited with {status}. Waiting for a change.")

    def _restart(self, snapshot: Snapshot | None) -> None:
        def connect(hosts: list[Host]) -> None:
            self._disconnect()
            self._sessions = self._selection.transport.open(hosts, self._selection.workspace.link_timeout)
            introduce(self._selection.workspace, self._sessions)
            self._start(self._sessions, snapshot)

        try:
            if self._sessions:
                return self._start(self._sessions, snapshot)
        except HostUnreachable:
            self._selection.report("The link has dropped. Reconnecting.")
        return self._selection.reach(connect)

    def _start(self, sessions: Sessions, snapshot: Snapshot | None) -> None:
        workspace = self._selection.workspace
        self._syncer = self._syncer or Syncer(workspace, self._selection.report)
        snapshot = snapshot or self._syncer.scanner.scan()
        old, self._run = self._run, None
        if old:
            old.ask_to_stop()
        chosen = self._selection.chosen([session.host for session in sessions.all])
        cycle.begin(sessions, workspace.remote_dir, self._command, chosen)
        if old and not old.await_end():
            raise HostUnreachable("The old run has not confirmed that it stopped.")
        if self._ran:
            self._selection.report("Changed. Running again.")
        cycle.bring_in_step(sessions, self._syncer, snapshot, run_follows=True)
        self._run, self._ran = cycle.start(self._selection, sessions, chosen, self._command), snapshot.id
        self._complain = without_repeats(self._selection.report)

    def _disconnect(self) -> None:
        if self._run:
            self._run.stop()
        if self._sessions:
            self._sessions.close(wait=True)
        self._run = self._sessions = None
