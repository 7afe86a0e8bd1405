"""Brings the hosts' folders in line with a snapshot."""

import hashlib
import os
import socket
import stat
from collections.abc import Iterator
from functools import cache
from typing import Any

from tpustack import parallel, paths
from tpustack.config.workspace import Workspace
from tpustack.errors import TpustackError
from tpustack.runner.wire import CHUNK_BYTES
from tpustack.runs.plan import Plan, plan_changes, refuse_if_emptied, refuse_if_foreign
from tpustack.runs.snapshot import Scanner, Snapshot, digest_text
from tpustack.text import Report, count
from tpustack.transport.base import Sessions
from tpustack.transport.session import Message, Session

_WORTH_ANNOUNCING = 200  # files


def introduce(workspace: Workspace, sessions: Sessions, *, take_over: bool = False) -> None:
    """Lets each host pick the workspace's folder, unless tpustack.yaml names it. It costs no round trip."""
    for session in () if workspace.names_remote_dir else sessions.all:
        session.send(
            "workspace", folder=workspace.remote_dir, owner=_owner(workspace)["id"], take_over=take_over
        )


@cache
def _public_key() -> str:
    file = paths.client_key().with_suffix(".pub")
    return file.read_text() if file.exists() else ""


def _owner(workspace: Workspace) -> dict[str, str]:
    """By this client's key rather than its host name, which changes with a laptop's network."""
    return {
        "id": paths.short_hash(_public_key(), workspace.root),
        "label": f"{socket.gethostname()}:{workspace.root}",
    }


class Syncer:
    def __init__(self, workspace: Workspace, report: Report, *, force: bool = False) -> None:
        self.scanner = Scanner(workspace.root)
        self._workspace = workspace
        self._report, self._force = report, force
        self._owner = _owner(workspace)

    def plan(self, snapshot: Snapshot, replies: dict[Session, Message]) -> dict[Session, Plan]:
        """Raises, with nothing changed on any host, if one of them must not be synced."""
        by_manifest = {snapshot.id: Plan((), ())}
        for manifest_id in {reply["manifest_id"] for reply in replies.values()} - {snapshot.id}:
            if (manifest := self.scanner.recall(manifest_id)) is not None:
                by_manifest[manifest_id] = plan_changes(snapshot.files, manifest)

        def plan_one(session: Session) -> Plan:
            reply, where = replies[session], f"{self._workspace.remote_dir} on {session.host.label}"
            plan = by_manifest.get(reply["manifest_id"])
            if plan is None:
                session.send("manifest")
                plan = plan_changes(snapshot.files, session.receive()["files"])
            if not self._force:
                refuse_if_foreign(self._owner, reply["workspace"], where)
                refuse_if_emptied(plan, snapshot.files, where)
            return plan.repairing(reply["stale"], snapshot.files)

        return dict(zip(replies, parallel.results(plan_one, replies), strict=True))

    def is_in_step(self, snapshot: Snapshot, reply: Message) -> bool:
        return (reply["manifest_id"], reply["workspace"], reply["stale"]) == (snapshot.id, self._owner, [])

    def apply(self, snapshot: Snapshot, plans: dict[Session, Plan], *, confirm: bool) -> None:
        """Without `confirm` it saves a round trip, and a failure comes as the answer to the next message."""
        largest = max((len(plan.write) for plan in plans.values()), default=0)
        if largest >= _WORTH_ANNOUNCING:
            self._report(f"Sending {largest} files to {count(len(plans), 'host')}.")
        parallel.results(lambda session: self._apply_one(session, snapshot, plans[session], confirm), plans)

    def _apply_one(self, session: Session, snapshot: Snapshot, plan: Plan, confirm: bool) -> None:
        session.send("plan", workspace=self._owner, delete=plan.delete, write=plan.write)
        exact = True  # false if a file changed while it was sent
        for path in plan.write:
            for data, fields in _pieces(f"{self._workspace.root}/{path}"):
                if not session.send("file", data, path=path, **fields):
                    session.receive()
            exact &= fields.get("digest") == snapshot.files[path]
        session.send("commit", manifest_id=snapshot.id if exact else None, confirm=confirm)
        if confirm:
            session.receive()


def _pieces(path: str) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """The last piece carries the digest of what was really read."""
    try:
        found = os.lstat(path)
        if stat.S_ISLNK(found.st_mode):
            target = os.fsencode(os.readlink(path))
            yield target, {"mode": None, "digest": digest_text(None, hashlib.sha256(target))}
            return
        mode, content = found.st_mode & 0o777, hashlib.sha256()
        with open(path, "rb") as file:
            while len(data := file.read(CHUNK_BYTES)) == CHUNK_BYTES:
                content.update(data)
                yield data, {"mode": mode}
        content.update(data)
        yield data, {"mode": mode, "digest": digest_text(mode, content)}
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        yield b"", {"abandon": True}
    except OSError as error:
        raise TpustackError(f"Cannot read {path}: {error.strerror}.") from None
