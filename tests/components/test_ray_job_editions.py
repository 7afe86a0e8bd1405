import io
import zipfile

import pulumi
import pytest

from tests.support.workloads import gke_config
from tpustack.components.ray_job_editions import Editions
from tpustack.config import manifests
from tpustack.config.pods import Surroundings
from tpustack.errors import ConfigError
from tpustack.runs.ray import working_dir

WITH_CODE = {"type": "v6e-16", "entrypoint": "a && b", "pip": ["x"], "buckets": ["data"], "workingDir": "."}
AUTOSCALED = {"type": "v6e-16", "entrypoint": "python x.py", "minCount": 0}


@pytest.fixture
def code(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, text in {"a.py": "print(1)\n", "sub/b.sh": "x\n", ".hidden": "h\n"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "sub/b.sh").chmod(0o755)
    return tmp_path


def editions(settings, code):
    gke = gke_config(
        rayJobs={"job": settings | ({"workingDir": str(code)} if "workingDir" in settings else {})}
    ).gke
    return Editions("job", gke.ray_jobs["job"], Surroundings(gke))


@pytest.mark.parametrize(
    ("settings", "is_kuberay_1_5", "digests"),
    [
        (WITH_CODE, True, ["43dc7aaea8eb", "66b3516f6a3a"]),
        (AUTOSCALED, True, ["d3418ac25684", "5ea1c01e5be7"]),
        (WITH_CODE, False, ["8be61a7e8725", "cb540b5d3f0f"]),
        (AUTOSCALED, False, ["a1154e061914", "937f7f3ec808"]),
    ],
)
def test_a_job_keeps_the_manifest_that_a_release_gave_it_until_it_is_edited(
    code, settings, is_kuberay_1_5, digests
):
    """Never change a digest here: that would end users' running jobs. Add an edition instead."""
    assert len(digests) == len(manifests.EDITIONS)
    for digest in digests:
        for is_upgraded in {is_kuberay_1_5, True}:
            assert editions(settings, code).choose(is_upgraded, {"job": digest}).digest == digest
    edited = editions({**settings, "keepFor": "1h"}, code).choose(is_kuberay_1_5, {"job": digests[0]})
    assert "safe-to-evict" in str(edited.spec["submitterPodTemplate"])


def test_a_working_directory_is_what_git_lists_and_packs_the_same_every_time(code):
    (code / ".gitignore").write_text("*.log\n")
    first = working_dir.pack(code, 2)
    (code / "big.log").write_bytes(bytes(working_dir.LARGEST_BYTES))
    (code / "a.py").chmod(0o600)
    assert working_dir.pack(code, 2) == first
    names = [".gitignore", ".hidden", "a.py", "sub/b.sh", "sitecustomize.py"]
    assert zipfile.ZipFile(io.BytesIO(first)).namelist() == [f"code/{name}" for name in names]
    (code / ".gitignore").write_text("")
    with pytest.raises(ConfigError, match="holds over"):
        working_dir.pack(code, 2)


def test_a_job_whose_folder_only_the_first_edition_can_pack_goes_on_but_cannot_start_anew(code):
    (code / ".large").write_bytes(bytes(working_dir.LARGEST_BYTES))
    assert editions(WITH_CODE, code).choose(True, {"job": "43dc7aaea8eb"}).digest == "43dc7aaea8eb"
    with pytest.raises(pulumi.RunError, match=r"rayJobs\.job\.workingDir: .* holds over"):
        editions(WITH_CODE, code).choose(True, {})
