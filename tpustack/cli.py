"""The `tpustack` command: the invoke collection, from any directory."""

import gc
import os
import sys
from typing import Any

from tpustack.errors import BROKEN_PIPE_STATUS


def plain_arguments(definition: Any, words: list[str]) -> dict[str, Any] | None:
    """What invoke would make of flags that are typed in full, once each. None leaves the rest to it."""
    from tpustack.tasks.base import LIST_FLAGS, SHORT_FLAGS

    defaults = dict(zip(definition.flags, definition.body.__defaults__, strict=True))
    names = {f"-{short}": name for name, short in SHORT_FLAGS.items() if name in defaults}
    for name, default in defaults.items():
        names[f"--{'no-' * (default is True)}{name.replace('_', '-')}"] = name
    found: dict[str, Any] = {name: [] for name in LIST_FLAGS if name in defaults}
    flags = iter(words[: words.index("--")] if "--" in words else words)
    for word in flags:
        if not (name := names.get(word, "")) or (name in found and name not in LIST_FLAGS):
            return None
        if isinstance(defaults[name], bool):
            found[name] = not defaults[name]
        elif not (value := next(flags, "")).strip() or value.startswith("-"):
            return None
        else:
            found[name] = [*found[name], value] if name in LIST_FLAGS else value
    return found


def main() -> None:
    if sys.argv[1:2] == ["execute"]:  # the one task that is quicker than importing invoke
        from tpustack.tasks.inner_loop import execute

        if (arguments := plain_arguments(execute, sys.argv[2:])) is not None:
            status = execute.run(arguments)
            gc.freeze()  # or Python's exit would first collect all that the task has made
            sys.exit(status)
    from tpustack.tasks import program

    try:
        program.run()
    except BrokenPipeError:
        os._exit(BROKEN_PIPE_STATUS)
