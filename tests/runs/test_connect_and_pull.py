import os
import subprocess
from pathlib import Path

import pytest

from tests.support.site import tree
from tpustack.config.workspace import Workspace
from tpustack.errors import TpustackError
from tpustack.runs.ray.outputs import pull_output
from tpustack.slices.directory import Directory
from tpustack.slices.selection import Selection
from tpustack.state.inventory import Inventory
from tpustack.state.stack import Stack


def test_connect_opens_a_shell_in_the_remote_folder(repo):
    repo.configure(remoteDir="~/it's $(here)")
    output = repo.run("connect", input="pwd\n").stdout
    assert f"{repo.remote().parent}/it's $(here)\n" in output


def test_one_include_line_makes_ssh_and_scp_work(repo, site, tmp_path):
    config, dotfile = Path.home() / ".ssh/config", tmp_path / "dotfile"
    original = b"Host *\r\n  User someone-else # \xff\r\n  ControlPath none"
    dotfile.write_bytes(original)
    dotfile.chmod(0o640)
    config.parent.mkdir(exist_ok=True)
    config.unlink(missing_ok=True)
    config.symlink_to(dotfile)
    for _ in range(2):
        assert "dev-tpu-four" in repo.run("connect", "--no-shell", "--tpu-name", "four").stderr
    line, _, rest = config.read_bytes().partition(b"\n\n")
    assert (line.split()[0], rest) == (b"Include", original)
    assert (config.is_symlink(), dotfile.stat().st_mode & 0o777) == (True, 0o640)

    # ssh finds its config through the account, not through HOME.
    subprocess.run(["scp", "-F", config, dotfile, "dev-tpu-four.2:copied"], check=True)
    assert (site.roots("four")[2] / "home/copied").read_bytes() == dotfile.read_bytes()
    root = subprocess.run(
        ["ssh", "-F", config, "dev-tpu-four", "echo $TPUSTACK_ROOT"], capture_output=True, text=True
    )
    assert root.stdout == f"{site.roots('four')[0]}\n"


def test_pull_fetches_paths_and_globs_and_does_not_sync_them_back(repo):
    repo.execute(
        "mkdir -p 'my runs/a' && echo 1 >'my runs/a/x.pb' && echo 2 >'y[0].txt' && ln -s /etc 'my runs/out'"
    )
    assert "Skipped my runs/out" in repo.run("pull", "--", "my runs", "y[0].txt").stderr
    assert tree(repo.root / "pulled").keys() == {".gitignore", "my runs/a/x.pb", "y[0].txt"}
    assert "up to date" in repo.run("sync").stdout
    assert "Nothing matches *.none" in repo.run("pull", "*.none", status=1).stderr


def test_pull_from_several_hosts_makes_a_folder_for_each(repo, tmp_path):
    everywhere = ("--tpu-name", "multi", "--worker", "all")
    repo.execute("mkdir -p a/b; echo $TPUSTACK_WORKER >a/b/trace.json", *everywhere)
    repo.run("pull", "**/*.json", "--to", str(tmp_path / "out"), *everywhere)
    assert {name: content for name, (_, content) in tree(tmp_path / "out").items()} == {
        "worker-0/a/b/trace.json": b"0\n",
        "worker-1/a/b/trace.json": b"1\n",
    }


def test_setup_env_runs_uv_on_every_host_and_a_failure_is_a_failure(repo):
    offline = ("--tpu-name", "multi", "-e", "UV_OFFLINE=1")
    assert "`uv sync` failed" in repo.run("setup-env", *offline, status=2).stderr
    repo.write("pyproject.toml", '[project]\nname = "research"\nversion = "1"\nrequires-python = ">=3.11"\n')
    repo.run("setup-env", *offline)
    assert all(os.path.exists(repo.remote("multi", worker) / ".venv/bin/python") for worker in range(2))
    prefix = repo.run(
        "execute", *offline, "--", "uv", "run", "python", "-c", "import sys; print(sys.prefix)"
    ).stdout
    assert prefix == f"{repo.remote('multi')}/.venv\n"


def test_pull_keeps_both_versions_of_what_is_not_committed_or_pulled(repo):
    for name in ("edited", "committed"):
        repo.write(name, "old")
    repo.git("add", "--all")
    repo.git("commit", "--message", "first")
    repo.execute("mkdir folder; for file in edited committed log folder/x; do echo host >$file; done")
    repo.write("edited", "mine")
    repo.write("folder", "a file of mine")
    pull = ("pull", "--to", ".", "--", "edited", "committed", "log", "folder")
    assert "Your own edited was in the way. It is now edited.local-1." in repo.run(*pull).stderr
    (repo.remote() / "log").write_text("longer")
    assert "in the way" not in repo.run(*pull).stderr
    found = {name: content.strip() for name, (_, content) in tree(repo.root).items()}
    assert {name: found[name] for name in found if "local" in name} == {
        "edited.local-1": b"mine",
        "folder.local-1": b"a file of mine",
    }
    assert [found[name] for name in ("edited", "committed", "folder/x", "log")] == [b"host"] * 3 + [b"longer"]


def test_pull_keeps_what_a_filter_has_left_out_of_the_commit(repo):
    repo.git("config", "filter.strip.clean", "sed /output/d")
    repo.write(".gitattributes", "notebook filter=strip\n")
    repo.write("notebook", "code\noutput\n")
    repo.git("add", "--all")
    repo.git("commit", "--message", "first")
    repo.execute("echo host >notebook")
    repo.run("pull", "--to", ".", "notebook")
    assert (repo.root / "notebook.local-1").read_text() == "code\noutput\n"


def test_a_jobs_output_is_pulled_from_its_bucket(cloud, tmp_path):
    cloud.settings.bucket_locations["outputs"], cloud.settings.page_size = "US-EAST5", 2
    inside = {"a b/%2F?.npz": b"\xff" * 3_000_000, "empty": b"", "folder/": b"", "../escaped": b"x"}
    for name, content in {**inside, "../job-12/other": b"x"}.items():
        cloud.world.storage.insert("outputs", f"jobs/job-1/{name}".replace("job-1/../job", "job"), content)
    (root := tmp_path / "workspace").mkdir()
    stack = Stack(tmp_path, "s")
    stack.remember(
        Inventory("s", "id", "test-project", cloud.cloud.local_folder, outputs="gs://outputs/jobs")
    )
    selection = Selection(Workspace(root, root, "work"), Directory(stack), print)
    pull_output(selection, "job-1", None)
    pulled = {name: content for name, (_, content) in tree(root / "pulled").items() if name != ".gitignore"}
    assert pulled == {f"job-1/{name}": inside[name] for name in ("a b/%2F?.npz", "empty")}
    with pytest.raises(TpustackError, match="There is nothing in gs://outputs/jobs/job-2"):
        pull_output(selection, "job-2", None)
