"""Runs beside the head of an autoscaling RayCluster whose slices have several hosts.

Ray's autoscaler counts hosts, and rounds down to whole slices. So the one host that a job first asks for
comes to no slice. This rounds up instead. It is in RayJobs' manifests, so an edit here takes a new edition.
"""

import math
import os
import time

import requests
from ray.autoscaler.v2.sdk import get_cluster_status

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
PAUSE_SECONDS = 3
LOOKS = 3  # longer than a round of the autoscaler, whose figures can count a new pod twice


def call(method: str, patch: object = None) -> requests.Response:
    with open(f"{ACCOUNT}/token") as token, open(f"{ACCOUNT}/namespace") as namespace:
        headers = {"Authorization": f"Bearer {token.read()}", "Content-Type": "application/json-patch+json"}
        path = f"namespaces/{namespace.read()}/rayclusters/{os.environ['RAY_CLUSTER_NAME']}"
    url = f"https://kubernetes.default/apis/ray.io/v1/{path}"
    reply = requests.request(method, url, headers=headers, json=patch, verify=f"{ACCOUNT}/ca.crt", timeout=30)
    reply.raise_for_status()
    return reply


def slices_needed() -> int:
    """0 unless the autoscaler waits for hosts that the RayCluster does not ask for."""
    status = get_cluster_status("127.0.0.1:6379")
    if not status.pending_launches:
        return 0
    (group,) = call("GET").json()["spec"]["workerGroupSpecs"]
    nodes = [*status.active_nodes, *status.idle_nodes, *status.pending_nodes]
    hosts = sum(node.ray_node_type_name == group["groupName"] for node in nodes)
    hosts += sum(launch.count for launch in status.pending_launches)
    needed = min(math.ceil(hosts / group["numOfHosts"]), group["maxReplicas"])
    return int(needed) if needed > group["replicas"] else 0


def main() -> None:
    seen = [0] * LOOKS
    while True:
        time.sleep(PAUSE_SECONDS)
        try:
            seen = [*seen[1:], slices_needed()]
            if min(seen):
                call(
                    "PATCH",
                    [{"op": "replace", "path": "/spec/workerGroupSpecs/0/replicas", "value": min(seen)}],
                )
        except Exception as error:  # Ray may not be up yet
            print(f"tpustack cannot round up to whole slices now: {error!r}", flush=True)


if __name__ == "__main__":
    main()
