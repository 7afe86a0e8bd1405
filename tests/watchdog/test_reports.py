"""What a host says of its idleness."""

import os
import runpy
import time

import pytest

from tests.support.declared import CHECKOUT

SCRIPT = str(CHECKOUT / "startup-scripts/report_idleness.py")


@pytest.mark.parametrize("task", [("sync",), ("pull", "tasks.py")])
def test_a_sync_or_a_pull_is_a_use_of_the_host(repo, task):
    repo.execute("true")
    repo.write("new")
    runs = repo.remote().parent / ".local/state/tpustack/attached-runs"
    os.utime(runs, (0, 0))
    repo.run(*task)
    assert runs.stat().st_mtime > 0


def test_the_end_of_idleness_is_told_at_once_and_busyness_no_more_often_than_google_allows(monkeypatch):
    main, now, reports = runpy.run_path(SCRIPT)["main"], [0], []

    def sleep(seconds):
        now[0] += seconds
        if now[0] > 200:
            raise TimeoutError

    stand_ins = {"Processes": object, "is_busy": lambda _: now[0] > 100, "last_run": int}
    main.__globals__.update(stand_ins, publish=reports.append, read=lambda _: "")
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(time, "sleep", sleep)
        patch.setattr(time, "time", lambda: now[0])
        main()
    assert [(each["at"], each["idle"]) for each in reports[4:8]] == [(100, 100), (102, 0), (122, 0), (142, 0)]
