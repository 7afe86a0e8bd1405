import pytest

from tests.transport.contract import TransportContract


class TestSsh(TransportContract):
    hosts = 2

    @pytest.fixture
    def repo(self, site, tmp_path):
        with site.workspace(tmp_path, tpuName="multi") as workspace:
            yield workspace
