"""Waits for GKE's Ray add-on. Pulumi's Kubernetes plugin would give up on its CRDs after 30 s."""

import json

from pulumi.dynamic import CreateResult, DiffResult, UpdateResult
from pulumi.output import contains_unknowns

from tpustack import clock
from tpustack.errors import CloudError, ConfigError
from tpustack.providers.base import Props, Provider, changed
from tpustack.transport.kubectl import kubectl_for

TIMEOUT_SECONDS = 900

# Never stored. That it is accepted shows that the CRD is served and the TPU webhook answers.
_PROBE = {
    "apiVersion": "ray.io/v1",
    "kind": "RayCluster",
    "metadata": {"generateName": "probe-"},
    "spec": {
        "headGroupSpec": {
            "rayStartParams": {},
            "template": {"spec": {"containers": [{"name": "ray-head", "image": "none"}]}},
        }
    },
}


class RayOperatorProvider(Provider):
    """`hasTokens` is read again only when an input changes: an automatic upgrade must not rerun jobs."""

    def refuse_loss(self, olds: Props, news: Props) -> None:
        if news.get("existing") and not olds.get("existing") and _server(olds) == _server(news):
            raise ConfigError(
                f"This stack made the cluster {news['existing']}, so naming it in `existing` would delete "
                "it. Undo the edit. Another stack can name it there."
            )
        removed = sorted({*olds.get("workloads", ())} - {*news.get("workloads", ())})
        if removed and olds["kubeconfig"] == news["kubeconfig"]:
            try:
                with kubectl_for(news["kubeconfig"]) as kubectl:
                    kubectl.get("rayclusters")
            except CloudError as error:
                raise CloudError(
                    f"The cluster does not answer, so Pulumi would forget {', '.join(removed)}, which would "
                    f"go on billing. Remove it once you can reach the cluster. {error}"
                ) from None

    def create(self, props: Props) -> CreateResult:
        return CreateResult("ray-operator", _await_operator(props))

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        edited = contains_unknowns(news) or changed(olds, news, ["kubeconfig", "version", "existing"])
        return DiffResult(changes=bool(edited))

    def update(self, _id: str, _olds: Props, news: Props) -> UpdateResult:
        return UpdateResult(_await_operator(news))


def _server(props: Props) -> str:
    return str(json.loads(props["kubeconfig"])["clusters"][0]["cluster"]["server"])


def _await_operator(props: Props) -> Props:
    with kubectl_for(props["kubeconfig"]) as kubectl:
        for _ in clock.attempts(TIMEOUT_SECONDS, longest_pause=3):
            try:
                crds = kubectl.get("crd", "rayclusters.ray.io", "rayjobs.ray.io")["items"]
                kubectl.run("create", "--dry-run=server", "--filename=-", stdin=json.dumps(_PROBE))
                kubectl.get("rayjobs")  # each CRD is served a moment after it is listed
            except CloudError as error:
                if props.get("existing"):  # it has been up for a while, so waiting will not help
                    raise CloudError(
                        f"Cannot make a RayCluster there. Check that `namespace` exists. {error}"
                    ) from None
                last_error = error
                continue
            (served,) = [version for version in crds[0]["spec"]["versions"] if version["name"] == "v1"]
            fields = served["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
            return {**props, "hasTokens": "authOptions" in fields}
    raise CloudError(f"The Ray add-on is not ready. Run `pulumi up` again. {last_error}")
