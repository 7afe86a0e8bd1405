"""A colleague acts while one of our calls is on its way."""

import time

import pytest

from tests.support.fake_cloud import ZONE
from tests.support.team import Team
from tpustack import names
from tpustack.errors import ConfigError, TpustackError
from tpustack.providers.slice import SliceProvider
from tpustack.slices.gate import Gate
from tpustack.slices.verdict import Order, Verdict, Why


@pytest.fixture
def lost(team, cloud):
    """The team, once its slice has been preempted."""
    team.up(dev={})
    cloud.settle()
    cloud.preempt()
    cloud.settle()
    return team


def delete_if_dead(team):
    return Gate(team.cloud.api, team.stack_id).delete(Order(ZONE, "s-dev", Why.DEAD, on_record=True))


def test_a_slice_that_is_healed_during_the_gates_look_is_spared(lost, cloud):
    cloud.once("GET /tpu", lambda: lost.laptop().heal("dev"), after=True)
    assert delete_if_dead(lost) is Verdict.SPARE
    assert cloud.names() == ["s-dev"]


def test_so_is_one_that_is_healed_while_the_laptop_sleeps(lost, cloud, monkeypatch):
    def sleep():
        before, morning = cloud.time, time.time() + 8 * 3600
        lost.laptop().heal("dev")
        cloud.time = before  # the monotonic clock stands still
        monkeypatch.setattr(time, "time", lambda: morning)

    cloud.once("GET /tpu", sleep, after=True)
    assert delete_if_dead(lost) is Verdict.SPARE


def test_a_slice_that_is_healed_during_pulumis_look_is_not_replaced(lost, cloud):
    resource = lost.resources["QueuedResource", "dev"]
    refreshed = SliceProvider().read(resource["id"], resource["outputs"]).outs
    cloud.once("GET /tpu", lambda: lost.laptop().heal("dev"), after=True)
    assert not SliceProvider().diff(resource["id"], refreshed, resource["inputs"]).replaces


def test_a_slice_that_is_healed_during_the_watchdogs_last_look_is_spared(cloud):
    team, alive_at_delete = Team(cloud, has_watchdog=True).up(dev={"recover": True}), []
    cloud.settle()
    cloud.preempt()
    cloud.settle()

    def note_deletes(call, send):
        if call.startswith("DELETE /tpu"):
            alive_at_delete.append(not cloud.api.get(ZONE, "s-dev").phase.is_dead)
        return send()

    def heal():
        cloud.hook = note_deletes
        team.laptop().heal("dev")
        cloud.time += 5

    # It saves its note of the death just before its last look.
    cloud.once("GET /tpu", lambda: cloud.once("/upload/", lambda: cloud.once("GET /tpu", heal, after=True)))
    team.watchdog.run()
    assert alive_at_delete == [False]


def test_a_slice_that_is_claimed_during_the_gates_look_is_spared(team, cloud):
    team.up(dev={})
    cloud.settle()
    claims = []
    cloud.once("GET /tpu", lambda: (claims.append("ours"), cloud.settle(5)), after=True)
    order = Order(ZONE, "s-dev", Why.UNCLAIMED, on_record=True, is_claimed=lambda: bool(claims))
    assert Gate(cloud.api, team.stack_id).delete(order) is Verdict.SPARE
    assert cloud.names() == ["s-dev"]


def test_the_gate_still_deletes_where_every_look_is_slow(lost, cloud):
    def slowly(call, send):
        cloud.time += 30
        return send()

    cloud.hook = slowly
    assert delete_if_dead(lost) is Verdict.DELETE
    assert cloud.names() == []


def test_a_group_that_is_released_as_it_is_made_is_not_made_again(cloud):
    team, groups_made = Team(cloud, api=names.COMPUTE_ENGINE).up(), []

    def count(call, send):
        if call.startswith("POST") and call.endswith("/instanceGroupManagers"):
            groups_made.append(call)
        return send()

    def release_at_first_look(call, send):
        if groups_made and call.startswith("GET") and "/instanceGroupManagers/" in call:
            cloud.hook = count
            team.laptop().release()
        return count(call, send)

    cloud.hook = release_at_first_look
    with pytest.raises(TpustackError):
        team.laptop().allocate(timeout=30)
    assert len(groups_made) == 1
    assert cloud.names() == []


def test_nothing_is_allocated_in_a_stack_that_was_destroyed_and_made_anew_meanwhile(team, cloud):
    cloud.once("GET /cloudscheduler", lambda: (team.destroy(), team.up()))
    with pytest.raises(ConfigError, match="is being changed or destroyed"):
        team.laptop().allocate()
    assert cloud.names() == []
