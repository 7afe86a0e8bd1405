"""How the local cloud's own process ends."""

import os
import shutil
import signal

import pytest

from tests.support.site import Site
from tests.support.tools import eventually, processes_mentioning
from tpustack.localcloud import daemon


@pytest.fixture
def own_site(tmp_path):
    with Site(tmp_path, {"tpustack:slices": {"dev": {"type": "v6e-4"}}}) as running:
        yield running


def test_it_stops_without_waiting_for_the_hosts_files_which_destroy_then_removes(own_site):
    folder, (root,) = own_site.cloud.emulator, own_site.roots("dev")
    assert processes_mentioning(root)
    os.kill(daemon.running_pid(folder), signal.SIGTERM)
    eventually(lambda: not daemon.running_pid(folder))
    assert root.exists() and processes_mentioning(root) == []
    daemon.destroy(folder)
    assert not root.exists()


def test_it_removes_the_hosts_itself_when_its_folder_is_deleted(own_site):
    (root,) = own_site.roots("dev")
    shutil.rmtree(own_site.cloud.emulator)
    eventually(lambda: not root.exists())
    assert processes_mentioning(root) == []
