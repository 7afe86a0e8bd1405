"""The way to a Ray head's dashboard, which is also its job server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tpustack import names
from tpustack.errors import ConfigError, TpustackError
from tpustack.model import Host
from tpustack.runs.forward import listening
from tpustack.slices.gke_cluster import Cluster
from tpustack.slices.selection import Selection
from tpustack.state.stack import Stack
from tpustack.transport import transport_of
from tpustack.transport.base import Transport


@dataclass(frozen=True)
class Dashboard:
    url: str
    token: str | None
    job_states: Callable[[], dict[str, Any]]  # by id, of the jobs of `submit --on`


def require_head(stack: Stack) -> None:
    if not (stack.inventory.head or stack.refresh().head):
        raise ConfigError(f"Stack {stack.name} has no Ray head. Add tpustack:ray, then run `pulumi up`.")


@contextmanager
def open_dashboard(selection: Selection, port: int = 0) -> Iterator[Dashboard]:
    """Of the head VM, or of a RayCluster or RayJob. Port 0 is any free one."""
    if workload := selection.ray_cluster():
        with Cluster(selection.stack).dashboard(workload, port) as (url, token, head):
            transport = transport_of(selection.report, kubeconfig=selection.stack.kubeconfig)
            yield Dashboard(url, token, partial(_job_states, transport, head))
    else:
        with _tunnel_to_head(selection, port) as dashboard:
            yield dashboard


@contextmanager
def _tunnel_to_head(selection: Selection, port: int) -> Iterator[Dashboard]:
    transport = selection.transport_to(selection.directory.resolve(names.HEAD))

    def ask(hosts: list[Host]) -> tuple[Host, int, str]:
        with transport.open(hosts) as sessions:
            found = sessions.all[0].ask("dashboard")
        return hosts[0], found["port"], found["token"]

    head, remote_port, token = selection.directory.reach(names.HEAD, ask)
    if not remote_port:
        raise TpustackError("Ray has not started on the head. `tpustack wait` says why.")
    with listening(port, lambda: transport.port_command(head, remote_port), "--port") as bound:
        yield Dashboard(f"http://127.0.0.1:{bound}", token, partial(_job_states, transport, head))


def _job_states(transport: Transport, head: Host) -> dict[str, Any]:
    with transport.open([head]) as sessions:
        return dict(sessions.all[0].ask("job_states"))
