"""Goes into a job's archive, and runs in each of its Ray workers before any task."""

import json
import os
from pathlib import Path


def load() -> None:
    """A task's own `env_vars` win. They are what this worker has not inherited from its raylet.

    Asking Ray for them this early crashes the worker.
    """
    inherited = os.fsdecode(Path(f"/proc/{os.getppid()}/environ").read_bytes()).split("\0")
    for name, value in json.loads(Path(__file__).with_suffix(".json").read_text()).items():
        if name not in os.environ or f"{name}={os.environ[name]}" in inherited:
            os.environ[name] = value
