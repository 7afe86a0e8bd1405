import pytest

from tests.support.declared import Declared, shipped
from tpustack.providers.pool_consent import PoolConsentProvider


def config(pool=None, stack=None):
    pools = {"big": {"type": "v6e-8", **(pool or {})}}
    return shipped("gke-v6e", {"tpustack:gke": {"pools": pools}, **(stack or {})})


def refusals(edited):
    olds, news = (Declared(each).one(":PoolConsent") for each in (config(), edited))
    return [failure.reason for failure in PoolConsentProvider().check(olds, news).failures]


@pytest.mark.parametrize(
    ("pool", "stack", "named"),
    [
        ({"type": "v6e-16"}, {}, "type (v6e-8 -> v6e-16)"),
        ({"hosts": 2}, {}, "hosts (1 -> 2)"),
        ({"zone": "us-east5-b"}, {}, "zone (us-east5-a -> us-east5-b)"),
        ({"capacity": "reserved", "reservation": "r"}, {}, "reservation (unset -> r)"),
        ({"threadsPerCore": 1}, {}, "threadsPerCore (unset -> 1)"),
        ({}, {"gcp:project": "other-project"}, "gcp:project (my-project -> other-project)"),
        ({}, {"tpustack:network": {"existing": "shared"}}, "network (gke-v6e -> shared)"),
    ],
)
def test_an_edit_that_deletes_a_pools_slices_needs_consent(pool, stack, named):
    (refusal,) = refusals(config(pool, stack))
    assert named in refusal
    assert "`allowReplace: true` under tpustack:gke.pools.big" in refusal

    consented = config({**pool, "allowReplace": True}, stack)
    assert refusals(consented) == []
    assert "Pool big has allowReplace set" in str(consented.warnings())


@pytest.mark.parametrize(
    "pool", [{"count": 3}, {"scaleToZero": False}, {"type": "V6E-8", "hosts": 1, "zone": "us-east5-a"}]
)
def test_resizing_a_pool_or_spelling_out_a_default_needs_none(pool):
    assert refusals(config(pool)) == []
