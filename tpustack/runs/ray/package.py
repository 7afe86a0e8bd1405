"""The workspace as the archive that a Ray job runs in."""

import json
import shlex
import zipfile
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path

from pathspec import GitIgnoreSpec

from tpustack.errors import ConfigError
from tpustack.runs.snapshot import list_files

LARGEST_UPLOAD_BYTES = 100 * 2**20  # the largest body that Ray's job server takes

# Ray shows a job's own `env_vars` in its job list, and passes them to workers as arguments.
# So variables travel as files: one for the entry point's shell, and one for a hook in each worker.
SHELL_VARIABLES = ".tpustack-env"
WORKER_HOOK = "_tpustack_env.load"


def write_archive(archive: Path, root: Path, excludes: Iterable[str], variables: Mapping[str, str]) -> None:
    """Holds what `sync` would send. Ray's own packer would drop tracked files that match .gitignore."""
    excluded = GitIgnoreSpec.from_lines(excludes)
    # Ray unpacks no symlinks, so a link to a file is sent as that file.
    sizes = {
        name: (root / name).stat().st_size
        for name in list_files(root)
        if not excluded.match_file(name) and (root / name).is_file()
    }
    _refuse_if_too_large(sum(sizes.values()), sizes)
    with zipfile.ZipFile(
        archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as packed:
        for name in sizes:
            try:
                packed.write(root / name, name)
            except UnicodeError:
                raise ConfigError(
                    f"Ray cannot take the file name {name!a}. Rename it, or use --exclude."
                ) from None
        if variables:
            packed.writestr(
                SHELL_VARIABLES, "".join(f"export {n}={shlex.quote(v)}\n" for n, v in variables.items())
            )
            packed.writestr("_tpustack_env.json", json.dumps(dict(variables)))
            packed.writestr("_tpustack_env.py", files(__package__).joinpath("worker_hook.py").read_text())
    _refuse_if_too_large(archive.stat().st_size, sizes)


def _refuse_if_too_large(total: int, sizes: Mapping[str, int]) -> None:
    if total >= LARGEST_UPLOAD_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
        raise ConfigError(
            f"The upload is {total / 2**20:.0f} MiB, and Ray takes under {LARGEST_UPLOAD_BYTES // 2**20}. "
            "Leave files out with --exclude, or `excludes` in tpustack.yaml. The largest:"
            + "".join(f"\n  {sizes[name] / 2**20:7.1f} MiB  {name}" for name in largest)
        )
