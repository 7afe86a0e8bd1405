import os
import shutil
import time

import psutil
import pytest


def require(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This test needs {what}.")


def require_tool(name):
    require(shutil.which(name), f"{name}, which `make test-judges` installs")
    return shutil.which(name)


def eventually(condition, seconds=60):
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause := min(pause * 1.5, 0.5))
    return value


def processes_mentioning(text):
    """Live processes whose arguments or environment hold `text`."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        words = [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()]
        if process.pid != os.getpid() and any(str(text) in word for word in words):
            found.append(process)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
