"""The runner as a child process, for tests that choose its user or its Python."""

import os
import sys
from pathlib import Path

from tpustack.model import Host, Slice
from tpustack.transport.openssh import ProcessPipes
from tpustack.transport.session import Session, remote_command


class LocalSessions:
    def __init__(
        self, home, root=None, prefix=(), path=f"{Path(sys.executable).parent}:{os.defpath}", identity=""
    ):
        self.hosts = [Host(Slice("dev", "dev", "zone", "v6e-4"), 0, 0, "127.0.0.1", "alias", identity)]
        env = {"HOME": str(home), "TPUSTACK_ROOT": str(root or home), "PATH": path}
        self.pipes = ProcessPipes([*prefix, "sh", "-c", remote_command()], env=env, cwd="/")
        self.only = Session(self.hosts[0], self.pipes, print)
        self.all = [self.only]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.only.close()
        self.pipes.wait(20)
