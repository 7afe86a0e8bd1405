import pulumi
import pytest

from tests.support.declared import Declared
from tests.support.workloads import gke_config, worker_group
from tpustack.config.gke_checks import ExistingCluster, what_is_lacking
from tpustack.providers.pool_consent import PoolConsentProvider
from tpustack.providers.ray_operator import RayOperatorProvider

DEV = {"dev": {"type": "v6e-16", "capacity": "spot"}}
POOLS = {"big": {"type": "v6e-16", "capacity": "spot"}}


def in_shared(pools, **sections):
    return gke_config(
        pools, existing="shared", location="us-east5", namespace="ours", rayClusters=DEV, **sections
    )


def test_only_our_pools_and_workloads_are_declared(google):
    declared = Declared(in_shared(POOLS))
    assert [each["type"] for each in declared.resources if each["type"].startswith("gcp:co")] == [
        "gcp:container/nodePool:NodePool"
    ]
    assert (declared.one(":NodePool")["cluster"], declared.one(":NodePool")["location"]) == (
        "shared",
        "us-east5",
    )
    inside = [each["inputs"] for each in declared.resources if each["type"].startswith("kubernetes:")]
    assert {each["metadata"]["namespace"] for each in inside} == {"ours"}
    assert google.faults(declared.resources) == []


@pytest.mark.parametrize(
    ("pools", "label"), [(POOLS, "tpustack/capacity"), ({}, "cloud.google.com/gke-spot")]
)
def test_a_workload_runs_on_our_pool_or_else_on_the_clusters_own(pools, label):
    assert (
        label
        in worker_group(Declared(in_shared(pools)).one(":RayCluster"))["template"]["spec"]["nodeSelector"]
    )


def test_what_the_cluster_lacks_is_named_with_its_remedy():
    with pytest.raises(pulumi.RunError, match=r"lacks the Ray add-on.*RayOperator=ENABLED"):
        Declared(gke_config({}, existing="without-ray"))
    gke = gke_config(existing="shared", rayClusters={"dev": {"type": "v6e-4", "buckets": ["data"]}}).gke
    bare = ExistingCluster("1.32.4-gke.1", True, True, False, False)
    lacking = what_is_lacking(gke, bare, "us-east5", uses_buckets=True)
    for problem, words in zip(
        lacking, ["mode: autopilot", "1.33 or later", "GCSFuse", "workload identity"], strict=True
    ):
        assert words in problem


def test_naming_the_stacks_own_cluster_is_refused_because_pulumi_would_delete_it():
    own, named = Declared(gke_config(POOLS)), Declared(gke_config(POOLS, existing="gke-v6e"))
    (refusal,) = RayOperatorProvider().check(own.one(":RayOperator"), named.one(":RayOperator")).failures
    assert "would delete it" in refusal.reason
    first_release = own.one(":PoolConsent")
    del first_release["fixed"]["tpustack:gke.existing"]
    assert PoolConsentProvider().check(first_release, own.one(":PoolConsent")).failures == []
    assert PoolConsentProvider().check(first_release, named.one(":PoolConsent")).failures != []
