"""What each release has promised still works. tests/data/promised has one list for each, never edited."""

import json
import pkgutil

import pytest

from tests.support import promises
from tests.support.declared import CHECKOUT
from tpustack.runs.ray.jobs import Job
from tpustack.slices.sweep import Leftover
from tpustack.state.inventory import Inventory
from tpustack.tasks import console

RELEASES = sorted((CHECKOUT / "tests/data/promised").glob("*.json"))


@pytest.fixture(params=RELEASES, ids=lambda file: file.stem)
def promised(request):
    return json.loads(request.param.read_text())


def test_every_name_imports_and_takes_its_old_arguments(promised):
    for name, old in promised["names"].items():
        found = pkgutil.resolve_name(name)
        if old:
            new = promises.parameters(found)
            assert [each.rstrip("=") for each in new[: len(old)]] == [each.rstrip("=") for each in old], name
            assert all(each in old for each in new if not each.endswith("=")), name


def test_every_task_and_flag_keeps_its_default(promised):
    assert promised["flags"].items() <= promises.flags().items()


def test_every_config_key_is_taken(promised):
    assert set(promised["configKeys"]) <= set(promises.config_keys())


def test_the_inventory_keeps_its_keys():
    state = json.loads((CHECKOUT / "tests/data/stored/1/dev-east5.state.json").read_text())
    old = state["deployment"]["resources"][0]["outputs"]["inventory"]
    assert Inventory.from_output(old).to_output() == old


def test_every_json_key_is_printed(promised, repo, capsys):
    def printed(*task):
        return json.loads(repo.run(*task, "--json", status=None).stdout)

    def as_printed(value):
        console.print_json(value)
        return json.loads(capsys.readouterr().out)

    (repo.site.folder / "Pulumi.test.yaml").write_text(
        "config: {gcp:project: my-project, gcp:zone: us-east5-a, tpustack:cloud: local}"
    )
    (status,), cost = printed("status", "--tpu-name", "one"), printed("cost")
    found = {
        "status": status,
        "status workers": status["workers"][0],
        "sync": printed("sync")[0],
        "doctor": printed("doctor")[0],
        "cost": cost,
        "cost lines": cost["lines"][0],
        "sweep": as_printed(Leftover("request", "name", "zone", "why")),
        "jobs": as_printed(Job("id", "RUNNING", "true", "me", 0, "", None)),
    }
    for task, keys in promised["jsonKeys"].items():
        assert set(keys) <= found[task].keys(), task
