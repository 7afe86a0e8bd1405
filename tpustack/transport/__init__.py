"""The ways to reach a host. Each is one `Transport`."""

from tpustack.text import Report
from tpustack.transport.base import Transport
from tpustack.transport.ssh import SshTransport


def transport_of(report: Report, *, forward_agent: bool = False) -> Transport:
    return SshTransport(report, forward_agent)
