"""What tasks print. Results go to standard output, and everything else to standard error."""

import json
import os
import sys
import threading
from typing import Any

from tpustack.names import camel
from tpustack.runner.wire import write_all

_writing = threading.Lock()


def say(message: str) -> None:
    """Never fails: a closed pipe or a full disk must not stop a release half-way."""
    try:
        sys.stderr.write(message + "\n")
        sys.stderr.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or Python's last flush would change the exit status


def write(data: bytes, stream: str = "out") -> None:
    """A command's own output, unchanged."""
    with _writing:
        write_all(1 if stream == "out" else 2, data)


def confirm(question: str) -> bool:
    """No, unless someone at a terminal says yes."""
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def print_json(value: Any) -> None:
    """A dataclass becomes an object with camelCase keys."""
    print(
        json.dumps(value, indent=2, default=lambda each: {camel(name): at for name, at in vars(each).items()})
    )
