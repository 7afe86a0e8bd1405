"""Up, execute and destroy on the local stack, in a scratch folder with its own Pulumi login."""

import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tpustack.errors import TpustackError
from tpustack.localcloud import daemon, host_packages
from tpustack.tasks import console, scaffold

_PULUMI_OPTIONS = ["-s", "local", "--yes", "--skip-preview", "--suppress-outputs"]


def run_demo() -> None:
    daemon.sshd_path()
    host_packages.install(console.say)
    started = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="tpustack-demo-") as scratch:
        demo = _Demo(Path(scratch))
        try:
            demo.step("1/3 A Ray head and a v6e-16 slice of four hosts", "pulumi", "up", *_PULUMI_OPTIONS)
            demo.step("    Until every host has joined Ray", "invoke", "wait", "--timeout", "5m")
            command = ["--worker", "all", "--cmd", "python examples/all_reduce.py"]
            demo.step("2/3 One JAX program on all 16 chips", "invoke", "execute", *command)
            demo.step("3/3 Nothing left", "pulumi", "destroy", *_PULUMI_OPTIONS)
        finally:
            for cloud in Path(scratch).glob("state/tpustack/local/*"):
                daemon.destroy(cloud)
    console.say(
        f"\nThe demo took {time.monotonic() - started:.0f} s. The README shows how to run it by hand."
    )


class _Demo:
    def __init__(self, scratch: Path) -> None:
        self._project = scratch / "project"
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("PULUMI_", "GIT_"))
        }
        self._env = {
            **inherited,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
            "XDG_STATE_HOME": str(scratch / "state"),
            "PULUMI_HOME": str(scratch / "pulumi"),
            "PULUMI_BACKEND_URL": f"file://{scratch}",
            "PULUMI_CONFIG_PASSPHRASE": secrets.token_hex(),
            "PULUMI_SKIP_UPDATE_CHECK": "true",
            "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",  # the local stack needs no plugin
        }
        for tool in ("pulumi", "git", "ssh"):
            if not shutil.which(tool, path=self._env["PATH"]):
                raise TpustackError(f"The demo needs {tool} on PATH. In a checkout, `make demo` installs it.")
        scaffold.init_project(self._project)
        self._run(["git", "init", "--quiet"])
        self._run(["pulumi", "stack", "init", "local"])

    def step(self, title: str, *command: str) -> None:
        console.say(f"\n== {title}\n$ {shlex.join(command)}")
        self._run(list(command))

    def _run(self, command: list[str]) -> None:
        process = subprocess.Popen(
            command, cwd=self._project, env=self._env, stdin=subprocess.DEVNULL, start_new_session=True
        )
        try:
            process.wait()
        except KeyboardInterrupt:  # a killed Pulumi, or one interrupted twice, leaves its plugins running
            process.send_signal(signal.SIGINT)
            process.wait()
            raise
        if process.returncode:
            raise TpustackError(f"`{shlex.join(command)}` failed: see above.")
