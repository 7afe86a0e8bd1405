"""git, on a folder's own repository."""

import os
import subprocess
from pathlib import Path

from tpustack import paths, programs
from tpustack.config.workspace import nearest

# A hook inherits these from the git command that runs it, and they would point ours at another view.
_OF_ANOTHER_COMMAND = {
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_CONFIG_PARAMETERS",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_PREFIX",
    "GIT_WORK_TREE",
}


def start(folder: str | Path, *arguments: str) -> subprocess.Popen[bytes]:
    env = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_COMMAND}
    return programs.start("git", "-C", folder, *arguments, env=env)


def options_without_a_repository(folder: Path) -> list[str]:
    """A plain folder borrows an empty repository, so that git still reads its .gitignore files."""
    if nearest(folder, ".git"):
        return []
    if not ((empty := paths.state_dir("empty.git")) / "HEAD").exists():
        start(empty, "init", "--quiet", "--bare").communicate()
    return [f"--git-dir={empty}", "--work-tree=."]


def is_committed(file: Path) -> bool:
    """Whether the last commit holds it as it is now."""
    committed = start(file.parent, "rev-parse", "--verify", f"HEAD:./{file.name}").communicate()[0]
    return (
        bool(committed) and committed == start(file.parent, "hash-object", "--", file.name).communicate()[0]
    )
