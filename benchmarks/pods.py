"""The inner loop on a pod beside kubectl, over a slow link. Prints rows for docs/benchmarks.md."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.inner_loop import execute, faster, medians, program
from benchmarks.setting import EDITED, HOME_BITS_A_SECOND, ROUND_TRIP_SECONDS, fill
from tests.support.node import KubernetesWithNode
from tests.support.pods import ONE_HOST, declare, project_in, workload
from tests.support.site import isolate

SAMPLES = 5


def main(folder: Path) -> None:
    isolate(folder)
    for name in ("node", "stack"):
        (folder / name).mkdir()
    with (
        KubernetesWithNode(folder / "node") as kubernetes,
        project_in(kubernetes, folder / "stack") as project,
    ):
        link = [*kubernetes.address.split(":"), str(ROUND_TRIP_SECONDS), str(HOME_BITS_A_SECOND)]
        command = [sys.executable, "-m", "benchmarks.slow_link", *link]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:
            assert proxy.stdout
            project.env["STAND_IN_CONTROL_PLANE"] = (
                f"127.0.0.1:{int(proxy.stdout.readline())} {kubernetes.certificate}"
            )
            declare(project, rayClusters={"dev": workload(ONE_HOST, minCount=0)})
            project.up()
            fill(repo := project.workspace(), 5000)
            repo.execute("true")
            repo.env["KUBECONFIG"] = os.fspath(next(project.state.rglob("kubeconfig")))
            (pod,) = kubernetes.get("pods", "--all-namespaces", "--selector=ray.io/node-type=worker")
            name = pod["metadata"]["name"]
            copy, run = (
                f"kubectl cp -c ray-worker {{}} {name}:/tmp",
                f"kubectl exec -c ray-worker {name} -- true",
            )
            one_file = program(repo, "sh", "-ec", f"{copy.format(EDITED)}/{EDITED}; {run}")
            everything = program(repo, "sh", "-ec", f"{copy.format('p0')}; {run}")
            ours, theirs = medians(repo, execute(repo), one_file)
            faster("`execute` on a pod", ours, "`kubectl cp` of the edited file + `exec`", theirs, 5)
            ours, theirs = medians(repo, execute(repo), everything, samples=SAMPLES)
            faster("`execute` on a pod", ours, "`kubectl cp` of the source + `exec`", theirs, 5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
