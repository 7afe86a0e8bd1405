"""Everything inside a GKE cluster: RayClusters, RayJobs, and the account and secrets that they use."""

import json
from dataclasses import dataclass
from typing import Any

import pulumi
import pulumi_kubernetes as kubernetes

from tpustack.components.randomness import random_token
from tpustack.config import manifests, pods
from tpustack.config.gke import RayJobConfig, WorkloadConfig
from tpustack.paths import short_hash
from tpustack.providers.ray_operator import RayOperatorProvider

_DIGEST = "tpustack/spec-digest"
_TAKE_FIELDS_BACK = {"pulumi.com/patchForce": "true"}


@dataclass(frozen=True)
class KubeRayArgs:
    surroundings: pods.Surroundings
    kubeconfig: pulumi.Input[str]
    cluster_id: pulumi.Input[str]
    after: list[pulumi.Resource]  # in place before any workload, and removed after the last
    hugging_face_token: pulumi.Input[str] | None = None


class _RayOperator(pulumi.dynamic.Resource, module="tpustack", name="RayOperator"):
    hasTokens: pulumi.Output[bool]


class KubeRay(pulumi.ComponentResource):
    def __init__(self, name: str, args: KubeRayArgs, *, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("tpustack:gke:KubeRay", name, None, opts)
        self._name, self._around, gke = name, args.surroundings, args.surroundings.gke
        self._provider = kubernetes.Provider(
            name,
            kubeconfig=args.kubeconfig,
            cluster_identifier=args.cluster_id,  # or a new kubeconfig would replace every workload
            delete_unreachable=True,  # they go with the cluster in any case
            opts=pulumi.ResourceOptions(parent=self),
        )
        props = {"kubeconfig": args.kubeconfig, "version": gke.version, "hasTokens": None}
        self._operator = _RayOperator(
            RayOperatorProvider(), name, props, pulumi.ResourceOptions(parent=self, depends_on=args.after)
        )
        self._after: list[pulumi.Resource] = [*args.after, self._operator]
        account = kubernetes.core.v1.ServiceAccount(
            name, metadata={"name": self._around.service_account}, opts=self._options()
        )
        self._after.append(account)
        if args.hugging_face_token:
            self._after.append(self._secret(pods.HF_SECRET, pods.HF_SECRET_KEY, args.hugging_face_token))
        for cluster_name, cluster in gke.ray_clusters.items():
            self._ray_cluster(cluster_name, cluster)
        for job_name, job in gke.ray_jobs.items():
            self._ray_job(job_name, job)
        self.register_outputs({})

    def _ray_cluster(self, name: str, cluster: WorkloadConfig) -> None:
        token = random_token(f"{self._name}-{name}", parent=self)
        secret = self._secret(manifests.token_secret(name), manifests.TOKEN_KEY, token)
        kubernetes.apiextensions.CustomResource(
            f"{self._name}-{name}",
            api_version=manifests.API_VERSION,
            kind="RayCluster",
            # Ray's autoscaler writes `replicas`, which makes it the owner of the whole list of groups.
            metadata={"name": name, "annotations": _TAKE_FIELDS_BACK},
            spec=manifests.ray_cluster(name, cluster, self._around)["spec"],
            opts=self._options(
                secret, ignore_changes=["spec.workerGroupSpecs[0].replicas"] if cluster.autoscales else []
            ),
        )

    def _ray_job(self, name: str, job: RayJobConfig) -> None:
        def spec(has_tokens: bool) -> Any:
            if not has_tokens:
                pulumi.log.warn(f"RayJob {name} runs without Ray's auth, which takes GKE 1.35 or later.")
            return manifests.ray_job(name, job, self._around, operator_has_tokens=has_tokens)["spec"]

        code = []
        if config_map := manifests.code_config_map(name, job):
            code.append(
                kubernetes.core.v1.ConfigMap(
                    f"{self._name}-{name}",
                    metadata=config_map["metadata"],
                    binary_data=config_map["binaryData"],
                    opts=self._options(),
                )
            )
        wanted = self._operator.hasTokens.apply(spec)
        # KubeRay ignores an edit, so that has to replace the job. But it also respells the spec, which
        # after a refresh would look like an edit, and end a running job. So only our own digest counts.
        digest = wanted.apply(lambda known: short_hash(json.dumps(known, sort_keys=True)))
        kubernetes.apiextensions.CustomResource(
            f"{self._name}-{name}",
            api_version=manifests.API_VERSION,
            kind="RayJob",
            metadata={"name": name, "annotations": {**_TAKE_FIELDS_BACK, _DIGEST: digest}},
            spec=wanted,
            opts=self._options(
                *code, replace_on_changes=[f'metadata.annotations["{_DIGEST}"]'], delete_before_replace=True
            ),
        )

    def _secret(self, name: str, key: str, value: pulumi.Input[str]) -> pulumi.Resource:
        return kubernetes.core.v1.Secret(
            f"{self._name}-{name}",
            metadata={"name": name},
            string_data={key: pulumi.Output.secret(value)},
            opts=self._options(),
        )

    def _options(self, *after: pulumi.Resource, **options: Any) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(
            parent=self, provider=self._provider, depends_on=[*self._after, *after], **options
        )
