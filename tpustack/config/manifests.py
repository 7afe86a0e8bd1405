"""RayClusters and RayJobs, and the objects that they refer to."""

import base64
import shlex
from dataclasses import replace

import yaml

from tpustack.config import pods
from tpustack.config.gke import RayJobConfig, WorkloadConfig
from tpustack.config.pods import Manifest, Surroundings
from tpustack.paths import short_hash

API_VERSION = "ray.io/v1"
WORKER_GROUP = "tpu"
TOKEN_KEY = "auth_token"


def token_secret(cluster: str) -> str:
    return f"{cluster}-ray-token"


def ray_cluster(name: str, workload: WorkloadConfig, around: Surroundings) -> Manifest:
    """The token is ours, which suits every KubeRay: its operator never calls a plain cluster."""
    token = pods.from_secret("RAY_AUTH_TOKEN", token_secret(name), TOKEN_KEY)
    around = replace(around, auth_env=[{"name": "RAY_AUTH_MODE", "value": "token"}, token])
    return _manifest("RayCluster", name, _cluster_spec(workload, around))


def ray_job(name: str, job: RayJobConfig, around: Surroundings, *, operator_has_tokens: bool) -> Manifest:
    """Before KubeRay 1.5.1 the operator polls a job with no token, so auth has to be off."""
    config_map = code_config_map(name, job)
    around = replace(
        around,
        auth_env=[] if operator_has_tokens else [{"name": "RAY_AUTH_MODE", "value": "disabled"}],
        code_config_map=config_map["metadata"]["name"] if config_map else None,
    )
    cluster = _cluster_spec(job, around)
    if operator_has_tokens:
        cluster["authOptions"] = {"mode": "token"}
    is_local = isinstance(job.working_dir, bytes)
    working_dir = f"file://{pods.CODE_FOLDER}/code.zip" if is_local else job.working_dir
    runtime_env = {key: value for key, value in {"working_dir": working_dir, "pip": job.pip}.items() if value}
    optional = {
        "runtimeEnvYAML": runtime_env and yaml.safe_dump(runtime_env),
        "activeDeadlineSeconds": job.deadline,
    }
    spec = {
        "entrypoint": job.entrypoint.strip() if _is_plain(job) else f"bash {pods.CODE_FOLDER}/entrypoint",
        "shutdownAfterJobFinishes": True,  # by default the TPUs stay allocated
        "ttlSecondsAfterFinished": job.keep_for,
        "rayClusterSpec": cluster,
        "submitterPodTemplate": _submitter(job, around),
        **{key: value for key, value in optional.items() if value},
    }
    return _manifest("RayJob", name, spec)


def code_config_map(name: str, job: RayJobConfig) -> Manifest | None:
    """Named for its content, so that an edit to the code is an edit to the job."""
    files = {} if _is_plain(job) else {"entrypoint": job.entrypoint.encode()}
    if isinstance(job.working_dir, bytes):
        files["code.zip"] = job.working_dir
    data = {file: base64.b64encode(content).decode() for file, content in files.items()}
    return {"metadata": {"name": f"{name}-{short_hash(data)}"}, "binaryData": data} if data else None


def _is_plain(job: RayJobConfig) -> bool:
    """KubeRay pastes the entry point into its submitter's shell script, so `a && b` would run b there."""
    return shlex.join(job.entrypoint.split()) == job.entrypoint.strip()


def _manifest(kind: str, name: str, spec: Manifest) -> Manifest:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _cluster_spec(workload: WorkloadConfig, around: Surroundings) -> Manifest:
    least = workload.count if workload.min_count is None else workload.min_count
    spec: Manifest = {
        "rayVersion": workload.ray_version,
        "headGroupSpec": {
            "rayStartParams": {"num-cpus": "0"},  # so that tasks do not crowd the head
            "template": pods.head_template(workload, around),
        },
        "workerGroupSpecs": [
            {
                "groupName": WORKER_GROUP,
                "replicas": least,  # these three count slices
                "minReplicas": least,
                "maxReplicas": workload.count,
                "numOfHosts": workload.accelerator.hosts,
                "rayStartParams": {},
                "template": pods.worker_template(workload, around),
            }
        ],
    }
    if workload.autoscales:
        spec["enableInTreeAutoscaling"] = True
        # It adds only whole slices, so with its default of 10 hosts at a time a larger one never starts.
        hosts = workload.count * workload.accelerator.hosts
        env = [*around.auth_env, {"name": "AUTOSCALER_MAX_CONCURRENT_LAUNCHES", "value": str(hosts)}]
        spec["autoscalerOptions"] = {"idleTimeoutSeconds": workload.idle_timeout, "env": env}
    return spec


def _submitter(job: RayJobConfig, around: Surroundings) -> Manifest:
    size = {"cpu": "500m", "memory": "1Gi"}
    container = {
        "name": "ray-job-submitter",
        "image": job.ray_image,
        **({"env": around.auth_env} if around.auth_env else {}),
        "resources": {"requests": size, "limits": dict(size)},
    }
    pull_secrets = {key: value for key, value in job.head_pod_spec.items() if key == "imagePullSecrets"}
    return {"spec": {"restartPolicy": "Never", "containers": [container], **pull_secrets}}
