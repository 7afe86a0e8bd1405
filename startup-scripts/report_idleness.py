#!/usr/bin/env python3
"""Tells the watchdog, in a guest attribute, for how long nothing has used this host. It runs as root.

On the head it tells when a plain Ray job last ran, which may use any slice, and which slices jobs wait for.
"""

from __future__ import annotations

import glob
import json
import os
import subprocess
import time

ROOT = os.environ.get("TPUSTACK_ROOT", "")
LOCK = ROOT + "/run/lock/tpustack-tpu.lock"
URL = "http://metadata.google.internal/computeMetadata/v1/instance/guest-attributes/tpustack/report"
LOOK_SECONDS = 2
# Google allows a VM ten queries a minute, and the watchdog's may count. The local cloud is in a hurry.
LOOKS_PER_REPORT = 4 if ROOT else 10
RAYS_OWN = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")


def read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


class Processes:
    """This host's. The local cloud's hosts share a machine, and each is one tree of processes."""

    def __init__(self) -> None:
        self.parents: dict[int, int] = {}
        self.names: dict[int, str] = {}
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            name, _, fields = read(f"/proc/{pid}/stat").partition("(")[2].rpartition(") ")
            if fields and fields[0] != "Z":
                self.names[pid], self.parents[pid] = name, int(fields.split()[1])
        if ROOT:
            ours = [pid for pid in self.lineage(os.getpid()) if f"={ROOT}\0" in read(f"/proc/{pid}/environ")]
            self.names = {pid: name for pid, name in self.names.items() if ours[-1] in self.lineage(pid)}
        self.commands = {pid: read(f"/proc/{pid}/cmdline") for pid in self.names}

    def lineage(self, pid: int) -> list[int]:
        found = [pid]
        while found[-1] in self.parents and len(found) < 100:
            found.append(self.parents[found[-1]])
        return found

    def is_login(self, pid: int) -> bool:
        """A shell, an editor or scp. tpustack's own connections stay open for a while, and do not count."""
        names = [self.names.get(each, "") for each in self.lineage(pid)]
        if names[0].startswith("sshd") or not any(name.startswith("sshd") for name in names):
            return False
        return not any("tpustack_runner" in self.commands.get(each, "") for each in self.lineage(pid))

    def is_ray_work(self, pid: int) -> bool:
        """A worker's title is that of its task or actor."""
        title = self.commands[pid]
        return title.startswith("ray::") and not title.startswith(RAYS_OWN)

    def is_plain_job(self, pid: int) -> bool:
        is_driver = "JobSupervisor" in self.commands.get(self.parents[pid], "")
        return is_driver and not any(word in self.commands[pid] for word in ("carried.driver", "while kill"))


def holds_tpu(pid: int) -> bool:
    for descriptor in glob.glob(f"/proc/{pid}/fd/*"):
        try:
            if os.readlink(descriptor).startswith((ROOT + "/dev/accel", ROOT + "/dev/vfio/", LOCK)):
                return True
        except OSError:
            continue
    return False


def is_busy(processes: Processes) -> bool:
    deadline = read(ROOT + "/etc/tpustack/lease").partition("\n")[0]
    return (deadline.isdigit() and int(deadline) > time.time()) or any(
        processes.is_login(pid)
        or processes.is_ray_work(pid)
        or "TPUSTACK_MARK=" in read(f"/proc/{pid}/environ")  # a run, with the lock or without
        or holds_tpu(pid)
        for pid in processes.names
    )


def last_run() -> float:
    """A short one may have come and gone between two looks."""
    traces = [LOCK, *glob.glob(ROOT + "/home/*/.local/state/tpustack/*runs")]
    return max((os.path.getmtime(each) for each in traces if os.path.exists(each)), default=0)


def wanted_slices(processes: Processes) -> list[str]:
    states = [json.loads(read(each) or "{}") for each in glob.glob(ROOT + "/var/lib/tpustack/jobs/*.json")]
    waiting = [each for each in states if "carried.driver" in processes.commands.get(each.get("pid"), "")]
    return sorted({name for each in waiting for name in each.get("wants", ())})


def publish(report: dict[str, object]) -> None:
    command = ["curl", "--fail", "--silent", "--show-error", "--max-time", "5", "--noproxy", "*"]
    if ROOT or os.path.exists("/run/tpustack-emulator.sock"):
        command += ["--unix-socket", ROOT + "/run/tpustack-emulator.sock"]
    subprocess.run(
        [*command, "-X", "PUT", "-H", "Metadata-Flavor: Google", "--data", json.dumps(report), URL]
    )


def main() -> None:
    is_head, last_busy = 'RAY_ROLE="head"' in read(ROOT + "/etc/tpustack/ray.env"), time.time()
    idle = 0.0
    while True:
        reported = idle
        for _ in range(LOOKS_PER_REPORT):
            time.sleep(LOOK_SECONDS)
            processes = Processes()
            if any(map(processes.is_plain_job, processes.names)) if is_head else is_busy(processes):
                last_busy = time.time()
            idle = max(time.time() - max(last_busy, 0 if is_head else last_run()), 0)
            if idle < reported - LOOKS_PER_REPORT * LOOK_SECONDS:
                break  # it is in use again, and the watchdog must not act on the last report
        publish({"at": time.time(), "idle": idle, "wanted": wanted_slices(processes) if is_head else []})


if __name__ == "__main__":
    main()
