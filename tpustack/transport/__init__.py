"""The ways to reach a host. Each is one `Transport`."""

from pathlib import Path

from tpustack.text import Report
from tpustack.transport.base import Transport
from tpustack.transport.ssh import SshTransport


def transport_of(report: Report, *, kubeconfig: Path | None = None, forward_agent: bool = False) -> Transport:
    """With a `kubeconfig`, the hosts are pods."""
    if kubeconfig:
        from tpustack.transport.pods import KubectlTransport

        return KubectlTransport(report, kubeconfig)
    return SshTransport(report, forward_agent)
