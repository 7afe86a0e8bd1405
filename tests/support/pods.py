"""A stack in an existing cluster whose pods really run."""

from contextlib import contextmanager

from tests.support.google_project import GoogleProject

NAMESPACE = "research"
ONE_HOST, TWO_HOSTS = {"type": "v6e-8"}, {"type": "v6e-8", "hosts": 2}
_SMALL = {"requests": {"cpu": "10m", "memory": "100M"}, "limits": {"cpu": "1", "memory": "2G"}}


def workload(shape, **settings):
    """Small enough for the node, and with CPU devices for chips."""
    env = {
        "JAX_PLATFORMS": "cpu",
        "GCE_METADATA_IP": "127.0.0.1:9",
        "JAX_NUM_CPU_DEVICES": 8 // shape.get("hosts", 1),
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_memory_monitor_refresh_ms": 0,
    }
    worker = {"containers": [{"name": "ray-worker", "resources": _SMALL}], "terminationGracePeriodSeconds": 2}
    head = {"containers": [{"name": "ray-head", "resources": _SMALL}], "terminationGracePeriodSeconds": 2}
    return {**shape, "env": env, "podSpec": worker, "headPodSpec": head, **settings}


@contextmanager
def project_in(kubernetes, folder):
    kubernetes.install_crds("1.5.1")
    kubernetes.start_operator()
    kubernetes.kubectl("create", "namespace", NAMESPACE)
    with GoogleProject(folder, "gke-v6e", kubernetes.env) as project:
        yield project


def declare(project, **sections):
    project.configure({"tpustack:gke": {"existing": "shared", "namespace": NAMESPACE, **sections}})
