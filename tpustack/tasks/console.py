"""What tasks print. Results go to standard output, and everything else to standard error."""

import io
import json
import os
import sys
import threading
from typing import Any

from tpustack.names import camel
from tpustack.runner.wire import write_all

_writing = threading.Lock()


class _PatientFile(io.FileIO):
    def write(self, data: Any) -> int:
        write_all(self.fileno(), data)
        return len(data)


def wait_when_full() -> None:
    """Python's own streams drop text if the pipe or terminal is non-blocking, as some programs leave it."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__") and not os.get_blocking(stream.fileno()):
            file = _PatientFile(stream.fileno(), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, stream.errors, write_through=True))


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
