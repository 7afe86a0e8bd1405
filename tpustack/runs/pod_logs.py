"""Shows or follows the logs of a workload's pods."""

import subprocess
from contextlib import ExitStack

from tpustack import parallel
from tpustack.errors import ConfigError, TpustackError
from tpustack.model import parse_workers
from tpustack.runs.output import Output
from tpustack.slices.gke_cluster import Cluster
from tpustack.slices.gke_health import Object, WorkloadHealth
from tpustack.slices.selection import Selection
from tpustack.state.inventory import Workload


def show_logs(
    selection: Selection, workload: Workload, source: str | None, lines: int, *, follow: bool
) -> None:
    """`run` is a RayJob's output, which outlives its cluster. Without --worker, the others are the head's."""
    cluster = Cluster(selection.stack)
    source = source or ("run" if workload.is_job and not selection.worker else "ray")
    if source == "run" and not workload.is_job:
        raise ConfigError(f"{workload.name} is a RayCluster. For a job's output, use `tpustack job-logs`.")
    if source == "run":
        subjects = {0: [f"job/{workload.name}"]}
    else:
        pods = _choose_pods(cluster.look([workload])[0], selection.worker)
        subjects = {
            worker: [pod["metadata"]["name"], f"--container={_container(pod, source)}"]
            for worker, pod in pods.items()
        }
    options = [f"--tail={lines}", f"--follow={str(follow).lower()}"]
    processes: dict[int, subprocess.Popen[bytes]] = {}

    def relay(index: int) -> None:
        process, output = processes[index], Output(selection.write, index if len(processes) > 1 else None)
        assert process.stdout
        for line in process.stdout:
            output.write(line)
        output.finish()
        if process.wait():
            raise TpustackError(f"Cannot read the log of {subjects[index][0]}. See `tpustack status`.")

    with ExitStack() as stopping:
        for index, subject in subjects.items():
            command = cluster.kubectl.command("logs", *subject, *options)
            processes[index] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
            stopping.callback(processes[index].terminate)
        parallel.results(relay, processes)


def _choose_pods(health: WorkloadHealth, worker: str | None) -> dict[int, Object]:
    pods = health.workers if worker else [health.head] if health.head else []
    if not pods:
        what = f"worker {worker}" if worker else "head"
        raise ConfigError(f"{health.workload.name} has no {what} now. {health.headline}.")
    return {each: pods[each] for each in parse_workers(worker or "0", len(pods), health.workload.name)}


def _container(pod: Object, source: str) -> str:
    """A worker starts up by waiting for the head, in its last init container."""
    waiting = pod["spec"].get("initContainers", [])[-1:] if source == "startup" else []
    return str((waiting or pod["spec"]["containers"])[0]["name"])
