"""How long a job of `submit --on` takes to start, and to start again. Prints rows for docs/benchmarks.md."""

import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

from benchmarks.table import row
from tests.support.site import Repo, Site, isolate, read_until
from tests.support.tools import eventually

SAMPLES = 5
TARGET_SECONDS = 10
CONFIG = {"tpustack:ray": {}, "tpustack:slices": {"dev": {"type": "v6e-16", "capacity": "spot"}}}


def to_first_output(repo: Repo, *on: str) -> float:
    started, job = time.perf_counter(), repo.start("submit", *on, "--cmd", "printf 'the %s\\n' output")
    read_until(job.stdout, "the output")
    took = time.perf_counter() - started
    assert job.wait() == 0
    return took


def to_restart(site: Site, repo: Repo, marks: Path) -> tuple[float, float]:
    """From the moment that the last new host has joined Ray, and from the preemption."""
    attempts, preempted = len(list(marks.iterdir())), time.time()
    site.simulator.preempt("us-east5-a", "test-dev")
    site.request("dev")

    eventually(lambda: len(list(marks.iterdir())) > attempts, 120)
    restarted = max(each.stat().st_mtime for each in marks.iterdir())
    return restarted - max(map(joined_ray, site.roots("dev"))), restarted - preempted


def joined_ray(root: Path) -> float:
    """A raylet logs this line once the head has registered it."""
    (log,) = root.glob("ray/session_2*/logs/raylet.out")
    line = next(each for each in log.read_text().splitlines() if "Raylet of id" in each)
    return datetime.strptime(line[1:24], "%Y-%m-%d %H:%M:%S,%f").timestamp()


def main(folder: Path) -> None:
    isolate(folder)
    with Site(folder, CONFIG) as site, site.workspace(folder) as repo:
        repo.run("wait", "--timeout", "5m")
        pairs = [(to_first_output(repo, "--on", "v6e-16"), to_first_output(repo)) for _ in range(SAMPLES)]
        ours, plain = map(statistics.median, zip(*pairs, strict=True))
        baseline, target = f"plain `submit`, {plain:.1f} s", f"{TARGET_SECONDS} s"
        row("`submit --on` to output, 4 hosts", f"{ours:.1f} s", baseline, "", target, ours < TARGET_SECONDS)
        (marks := folder / "attempts").mkdir()
        repo.run("submit", "--on", "dev", "--no-wait", "--cmd", f"touch {marks}/$TPUSTACK_ATTEMPT; sleep 999")
        eventually(lambda: any(marks.iterdir()), 60)
        pairs = [to_restart(site, repo, marks) for _ in range(SAMPLES)]
        ours, whole = map(statistics.median, zip(*pairs, strict=True))
        baseline = f"from the preemption, {whole:.1f} s"
        row(
            "A new slice in Ray, to the restart", f"{ours:.1f} s", baseline, "", target, ours < TARGET_SECONDS
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
