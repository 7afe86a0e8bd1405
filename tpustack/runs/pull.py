"""Fetches files from the hosts."""

import filecmp
import io
import itertools
import os
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from tpustack import parallel, paths
from tpustack.errors import TpustackError
from tpustack.model import Host
from tpustack.runs import git
from tpustack.runs.sync import introduce
from tpustack.slices.selection import Selection
from tpustack.text import Report, count
from tpustack.transport.session import Session
from tpustack.waits import waiting_for

DEFAULT_FOLDER = "pulled"


class _Archive(io.RawIOBase):
    """The runner's tar stream, as a file."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._buffer = b""
        self.unmatched: list[str] | None = None

    def read(self, size: int = -1) -> bytes:
        while not self._buffer and self.unmatched is None:
            message = self._session.receive()
            self._buffer, self.unmatched = message["data"], message.get("value")
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data


class _Landing:
    """Puts pulled files in place. It overwrites only what an earlier pull wrote, or what git has."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cache = paths.state_dir("pulls") / paths.short_hash(folder.resolve())
        self._pulled: dict[str, str] = paths.read_cache(self._cache) or {}

    def put(self, new: Path, name: Path) -> tuple[Path, Path] | None:
        """Returns the local file that was moved aside, and its new name."""
        target, kept = self._folder / name, None
        blocker = next((each for each in target.parents if os.path.lexists(each) and not each.is_dir()), None)
        if blocker or (os.path.lexists(target) and not self._is_replaceable(name, new)):
            old = blocker or target
            free = (old.with_name(f"{old.name}.local-{number}") for number in itertools.count(1))
            kept = old, old.rename(next(each for each in free if not os.path.lexists(each)))
        target.parent.mkdir(parents=True, exist_ok=True)
        os.replace(new, target)
        self._pulled[str(name)] = _look(target)
        return kept

    def save(self) -> None:
        paths.write_cache(self._cache, self._pulled)

    def _is_replaceable(self, name: Path, new: Path) -> bool:
        old = self._folder / name
        if self._pulled.get(str(name)) == _look(old):
            return True
        if old.is_symlink() or new.is_symlink():
            return old.is_symlink() and new.is_symlink() and old.readlink() == new.readlink()
        return old.is_file() and (filecmp.cmp(old, new, shallow=False) or git.is_committed(old))


def _look(path: Path) -> str:
    found = path.lstat()
    return f"{found.st_mtime_ns} {found.st_ctime_ns} {found.st_size}"


def destination_for(selection: Selection, to: Path | None) -> Path:
    destination = to or selection.workspace.root / DEFAULT_FOLDER
    if not destination.exists():
        destination.mkdir(parents=True)
        if not to:  # or the next sync would send it all back
            (destination / ".gitignore").write_text("*\n")
    return destination


def land(staging: Path, folder: Path, report: Report) -> int:
    """Moves the files into place, and returns their number."""
    files = [path for path in staging.rglob("*") if path.is_symlink() or not path.is_dir()]
    landing = _Landing(folder)
    for path in files:
        if kept := landing.put(path, path.relative_to(staging)):
            report(f"Your own {kept[0]} was in the way. It is now {kept[1]}.")
    landing.save()
    return len(files)


def pull(selection: Selection, patterns: list[str], to: Path | None) -> None:
    destination = destination_for(selection, to)

    def attempt(hosts: list[Host]) -> list[list[str]]:
        with selection.transport.open(selection.chosen(hosts)) as sessions:

            def fetch(session: Session) -> list[str]:
                introduce(selection.workspace, session)
                folder = (
                    destination / f"worker-{session.host.worker}" if len(sessions.all) > 1 else destination
                )
                return _fetch(session, selection.workspace.remote_cwd, patterns, folder, selection.report)

            with waiting_for("the files to arrive"):
                return parallel.results(fetch, sessions.all)

    unmatched = selection.reach(attempt, await_boot=False)
    if missing := [pattern for pattern in patterns if all(pattern in each for each in unmatched)]:
        problem = f"Nothing matches {', '.join(missing)} in {selection.workspace.remote_cwd}."
        if missing[0].startswith("job-"):
            problem += f" For a job's output, use `tpustack pull --job {missing[0]}`."
        raise TpustackError(problem)


def _fetch(session: Session, remote: str, patterns: list[str], folder: Path, report: Report) -> list[str]:
    """Unpacks beside `folder` first, so that a broken transfer overwrites nothing."""
    session.send("query", name="pack", arguments={"folder": remote, "patterns": patterns})
    stream = _Archive(session)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".pulling-") as staging:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=65536) as archive:
            archive.extractall(staging, filter=partial(_skip_unsafe, report))
        while stream.read(65536):
            pass
        pulled = land(Path(staging), folder, report)
    report(f"Pulled {count(pulled, 'file')} from {session.host.label} into {folder}.")
    return stream.unmatched or []


def _skip_unsafe(report: Report, member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
    try:
        return tarfile.data_filter(member, destination)
    except tarfile.FilterError:
        report(f"Skipped {member.name}: it is a special file, or a link that leads out of the folder.")
        return None
