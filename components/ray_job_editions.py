"""Picks the edition of a RayJob's manifest. Only the user's edit may change that of a job that exists."""

from pathlib import Path

import pulumi

from tpustack.config import manifests
from tpustack.config.gke import RayJobConfig
from tpustack.config.pods import Surroundings
from tpustack.errors import ConfigError, TpustackError
from tpustack.runs.ray import working_dir
from tpustack.transport.kubectl import kubectl_for

DIGEST = "tpustack/spec-digest"


def digests_in_cluster(kubeconfig: str) -> dict[str, str]:
    try:
        with kubectl_for(kubeconfig) as kubectl:
            jobs = [each["metadata"] for each in kubectl.get("rayjobs")["items"]]
    except TpustackError as error:
        if not pulumi.runtime.is_dry_run():
            raise pulumi.RunError(f"Cannot tell which RayJobs are running. {error}") from None
        pulumi.log.warn(f"This preview may show RayJobs as replaced that `up` will leave alone. {error}")
        return {}
    return {job["name"]: job.get("annotations", {}).get(DIGEST) for job in jobs}


class Editions:
    def __init__(self, name: str, job: RayJobConfig, around: Surroundings) -> None:
        self._name, self._job, self._around = name, job, around
        self._archives: dict[int, bytes | None] = {}
        for edition in manifests.EDITIONS:
            try:
                folder = job.working_dir
                self._archives[edition] = (
                    working_dir.pack(folder, edition) if isinstance(folder, Path) else None
                )
            except ConfigError as error:
                self._problem = f"tpustack:gke.rayJobs.{name}.workingDir: {error}"
        if not self._archives:
            raise pulumi.RunError(self._problem)
        if manifests.EDITIONS[-1] not in self._archives:
            pulumi.log.warn(f"{self._problem} Until then, the job cannot be started anew.")

    def choose(self, is_kuberay_1_5: bool, digests: dict[str, str]) -> manifests.RayJob:
        # The job may be from before the cluster was upgraded.
        kuberays = (False, True) if is_kuberay_1_5 else (False,)
        for edition, archive in self._archives.items():
            for is_newer in kuberays:
                found = manifests.ray_job(
                    self._name, self._job, self._around, archive, is_kuberay_1_5=is_newer, edition=edition
                )
                is_newest = (edition, is_newer) == (manifests.EDITIONS[-1], is_kuberay_1_5)
                if found.digest == digests.get(self._name) or is_newest:
                    return found
        raise pulumi.RunError(self._problem)
