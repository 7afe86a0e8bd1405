"""Fetches files from the hosts."""

import filecmp
import io
import itertools
import os
import tarfile
import tempfile
from pathlib import Path

from tpustack import console, parallel, paths
from tpustack.devloop import git
from tpustack.errors import TpustackError
from tpustack.hosts import access
from tpustack.hosts.link import Link
from tpustack.hosts.openssh import Crew
from tpustack.hosts.target import Target
from tpustack.place import Place

DEFAULT_FOLDER = "pulled"


class _Archive(io.RawIOBase):
    """The runner's tar stream, as a file."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._buffer = b""
        self.unmatched: list[str] | None = None

    def read(self, size: int = -1) -> bytes:
        while not self._buffer and self.unmatched is None:
            message = self._link.receive()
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


def pull(place: Place, patterns: list[str], to: Path | None) -> None:
    destination = to or place.workspace.root / DEFAULT_FOLDER
    if not destination.exists():
        destination.mkdir(parents=True)
        if not to:  # or the next sync would send it all back
            (destination / ".gitignore").write_text("*\n")

    def attempt(target: Target) -> list[list[str]]:
        with Crew(target, place.hosts(target)) as crew:

            def fetch(link: Link) -> list[str]:
                folder = destination / f"worker-{link.host.worker}" if len(crew.links) > 1 else destination
                return _fetch(link, place.workspace.remote_cwd, patterns, folder)

            return parallel.results(fetch, crew.links)

    unmatched = access.reach(place.stack, place.name, attempt, await_boot=False)
    if missing := [pattern for pattern in patterns if all(pattern in each for each in unmatched)]:
        raise TpustackError(f"Nothing matches {', '.join(missing)} in {place.workspace.remote_cwd}.")


def _fetch(link: Link, remote: str, patterns: list[str], folder: Path) -> list[str]:
    """Unpacks beside `folder` first, so that a broken transfer overwrites nothing."""
    link.send("query", name="pack", arguments={"folder": remote, "patterns": patterns})
    stream = _Archive(link)
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".pulling-") as staging:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=65536) as archive:
            archive.extractall(staging, filter=_skip_unsafe)
        while stream.read(65536):
            pass
        files = [path for path in Path(staging).rglob("*") if path.is_symlink() or not path.is_dir()]
        landing = _Landing(folder)
        for path in files:
            if kept := landing.put(path, path.relative_to(staging)):
                console.say(f"Your own {kept[0]} was in the way. It is now {kept[1]}.")
        landing.save()
    console.say(f"Pulled {console.count(len(files), 'file')} from {link.host.label} into {folder}.")
    return stream.unmatched or []


def _skip_unsafe(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
    try:
        return tarfile.data_filter(member, destination)
    except tarfile.FilterError:
        console.say(f"Skipped {member.name}: it is a special file, or a link that leads out of the folder.")
        return None
