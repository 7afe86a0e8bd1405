"""Whose turn it is. Every job's driver works it out from the same facts, so there is no scheduler to lose.

The facts are Ray's own list of jobs, and a file for each job on the head.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tpustack.runner import layout
from tpustack.runner.ray_queries import ask_dashboard

SLICES_KEY = "tpustack-slices"  # in a job's metadata: the cloud names of the slices that would do


@dataclass(frozen=True)
class Claim:
    job: str
    slices: list[str]  # the best first
    holds: str | None = None


def share_out(claims: list[Claim], present: Collection[str]) -> dict[str, str]:
    """The slice that each waiting job is next for, in the order of `claims`. It may not be there yet."""
    taken, due = {claim.holds for claim in claims}, {}
    for claim in claims:
        left = [name for name in claim.slices if name not in taken]
        if left and not claim.holds:
            due[claim.job] = next((name for name in left if name in present), left[0])
            taken.add(due[claim.job])
    return due


def claims() -> list[Claim] | None:
    """In the order of submission. None if Ray's job server does not answer."""
    if (jobs := ask_dashboard("/api/jobs/")) is None:
        return None
    found = []
    for job in sorted(jobs, key=lambda job: (job["start_time"] or 0, job["submission_id"] or "")):
        if job["status"] in ("PENDING", "RUNNING") and (slices := (job["metadata"] or {}).get(SLICES_KEY)):
            state = json.loads(layout.read(_file(job["submission_id"])) or "{}")
            found.append(Claim(job["submission_id"], state.get("slices", slices.split()), state.get("holds")))
    return found


def publish(job: str, state: dict[str, Any]) -> None:
    with open(_file(job) + ".new", "w") as file:
        json.dump({**state, "pid": os.getpid()}, file)
    os.replace(_file(job) + ".new", _file(job))


def _file(job: str) -> str:
    return os.path.join(layout.JOB_STATES, os.path.basename(job) + ".json")
