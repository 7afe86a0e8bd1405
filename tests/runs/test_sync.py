import json
import os
import shutil
import subprocess

from tests.support.site import tree
from tests.support.tools import eventually


def changes(repo, *flags):
    (host,) = json.loads(repo.run("sync", "--json", *flags).stdout)
    return host["send"], host["delete"]


def test_every_host_gets_gits_view_and_keeps_what_it_made(repo, tmp_path):
    library = tmp_path / "library"
    subprocess.run(["git", "init", "--quiet", library], check=True)
    (library / "lib.py").write_text("lib")
    subprocess.run("git add . && git commit -qm lib", shell=True, cwd=library, check=True)
    repo.git("submodule", "add", str(library), "vendor/library")
    repo.write(".gitignore", "__pycache__/\ndata/*\n**/data/*\n!data/keep.txt\n")
    repo.write("src/pkg/data/x.py", "tracked though ignored")
    repo.write("gone.py")
    repo.git("add", "--force", "src", "gone.py")
    for name in (
        "data/keep.txt",
        "a name.txt",
        "naïve\n'$(x)'\"*.txt",
        "-rf",
        os.fsdecode(b"latin-\xe9"),
        "empty",
    ):
        repo.write(name, name.encode(errors="replace") if name != "empty" else "")
    repo.write("run.sh", "#!/bin/sh").chmod(0o750)
    (repo.root / "link").symlink_to("src")
    (repo.root / "dangling").symlink_to("/nowhere")
    repo.write("data/big.bin", "ignored")
    repo.run("sync", "--tpu-name", "four")

    for worker in range(4):
        (repo.remote("four", worker) / "src/checkpoint").write_text("precious")
    (repo.root / "gone.py").unlink()
    repo.run("sync", "--tpu-name", "four")
    expected = {**tree(repo.root), "src/checkpoint": (0o644, b"precious")}
    del expected["data/big.bin"]
    assert {"vendor/library/lib.py", "src/pkg/data/x.py", "data/keep.txt", "link"} < expected.keys()
    for worker in range(4):
        assert tree(repo.remote("four", worker)) == expected


def test_only_changes_are_sent_and_dry_sends_nothing(repo):
    for name in "abc":
        repo.write(name, "1")
    repo.run("sync")
    repo.write("a", "2")
    repo.write("b", "1")
    (repo.root / "c").unlink()
    before = tree(repo.remote())
    assert repo.run("sync", "--dry").stdout == "Worker 0: 1 to send, 1 to delete.\n  send   a\n  delete c\n"
    assert tree(repo.remote()) == before
    assert changes(repo) == (["a"], ["c"])
    assert changes(repo) == ([], [])


def test_edits_on_the_host_are_put_right_and_a_wiped_host_is_noticed(repo):
    for name in "abc":
        repo.write(name, "1")
    repo.run("sync")
    (repo.remote() / "a").write_text("2")
    (repo.remote() / "b").unlink()
    assert changes(repo) == (["a", "b"], [])
    shutil.rmtree(repo.remote())
    repo.run("sync")
    assert tree(repo.remote()) == tree(repo.root)


def test_an_edit_of_the_same_size_in_the_same_second_is_not_hidden_by_bytecode(repo):
    for value in "123":
        repo.write("module.py", f"value = {value}")
        assert repo.execute("python -c 'import module; print(module.value)'").stdout == f"{value}\n"


def test_what_the_host_made_is_moved_aside_and_never_deleted(repo):
    repo.write("out/code.py")
    repo.run("sync")
    for name in ("out/checkpoint", "result", "pulled-copy"):
        (repo.remote() / name).write_text(f"host's {name}")
    shutil.rmtree(repo.root / "out")
    repo.write("out", "now a file")
    repo.write("result", "mine")
    repo.write("pulled-copy", "host's pulled-copy")
    assert repo.run("sync").stderr.count("was in the way") == 2
    for name in ("out/checkpoint", "result"):
        assert next(repo.remote().glob(f".tpustack/displaced/*/{name}")).read_text() == f"host's {name}"
    (repo.root / "pulled-copy").unlink()
    repo.run("sync")
    assert (repo.remote() / "pulled-copy").exists()


def test_nothing_is_deleted_through_a_symlink_that_the_host_made(repo, tmp_path):
    repo.write("data/a")
    repo.write("keep")
    repo.run("sync")
    shutil.move(repo.remote() / "data", tmp_path / "disk")
    (repo.remote() / "data").symlink_to(tmp_path / "disk")
    (repo.root / "data/a").rename(repo.root / "data/b")
    repo.run("sync")
    assert os.listdir(tmp_path / "disk") == ["a"]
    assert os.listdir(repo.remote() / "data") == ["b"]


def test_an_interrupted_sync_leaves_no_half_file_and_the_next_completes_it(repo):
    repo.write("big", "old")
    repo.run("sync")
    repo.write("added")
    os.truncate(repo.write("big"), 300 * 2**20)
    incoming = repo.remote() / ".tpustack/incoming"
    syncing = repo.start("sync")
    eventually(lambda: (incoming.parent.parent / "added").exists() and incoming.exists())
    syncing.kill()
    eventually(lambda: not incoming.exists())
    assert (repo.remote() / "big").read_text() == "old"
    (repo.root / "added").unlink()
    repo.write("big", os.urandom(2**20 + 1))
    repo.run("sync")
    assert tree(repo.remote()) == tree(repo.root)


def test_an_emptied_workspace_is_not_mirrored_without_force(repo):
    repo.write("src/a.py")
    repo.run("sync")
    shutil.rmtree(repo.root / "src")
    assert "would delete 1 file" in repo.execute("touch ran", status=1).stderr
    assert (repo.remote() / "src/a.py").exists()
    repo.run("sync", "--force")
    assert tree(repo.remote()) == tree(repo.root)


def test_one_workspace_is_not_mirrored_over_another(repo, site, tmp_path):
    repo.write("mine")
    repo.run("sync")
    other = site.workspace(tmp_path, tpuName="one", remoteDir=repo.root.name)
    other.write("theirs")
    assert str(repo.root) in other.run("sync", status=1).stderr
    assert tree(repo.remote()) == tree(repo.root)
    other.run("sync", "--force")
    assert tree(repo.remote()) == tree(other.root)


def displaced(repo, name):
    return sorted(file.read_text() for file in repo.remote().glob(f".tpustack/displaced/*/{name}"))


def test_a_synced_file_that_training_has_overwritten_is_never_destroyed(repo):
    for name in ("ckpt/model.pt", "ckpt/touched", "config", "code.py"):
        repo.write(name, "initial")
    repo.run("sync")
    for name in ("ckpt/model.pt", "config"):
        (repo.remote() / name).write_text("trained")
    (repo.remote() / "ckpt/touched").touch()
    repo.write(".gitignore", "__pycache__/\nckpt/\n")
    told = repo.run("sync").stderr
    assert "ckpt/model.pt was written there and was in the way. It is now at .tpustack/displaced/" in told
    assert displaced(repo, "ckpt/model.pt") == displaced(repo, "config") == ["trained"]
    assert told.count("was in the way") == 2
    assert (repo.remote() / "config").read_text() == "initial"


def test_gits_variables_in_a_hook_do_not_change_what_is_synced(repo):
    repo.write(".gitignore", "__pycache__/\ntracked\n")
    subprocess.run(["git", "init", "--quiet", repo.write("nested/file").parent], check=True)
    repo.git("add", "--force", repo.write("tracked"))
    repo.run("sync")
    hook = {
        "GIT_DIR": str(repo.root / ".git"),
        "GIT_WORK_TREE": str(repo.root),
        "GIT_INDEX_FILE": str(repo.root / ".git/next-index"),
        "GIT_CONFIG_PARAMETERS": f"'core.excludesFile={repo.write('.git/all', '*')}'",
    }
    assert "up to date" in repo.run("sync", env=hook).stdout
