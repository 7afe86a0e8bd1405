"""The inner loop beside rsync and ssh, over a 40 ms round trip. Prints the table in docs/benchmarks.md."""

import argparse
import inspect
import os
import random
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.table import row
from tests.support.site import Repo, Site, isolate, read_until, tree
from tpustack.transport import ssh_config
from tpustack.transport.openssh import ssh_command

ROUND_TRIP_SECONDS = 0.04
SAMPLES = 11

# From a small process of its own, because a child's peak memory starts at its parent's.
_PEAK_MEMORY = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(usage.ru_maxrss)
sys.exit(bool(status))
"""


def fill(repo: Repo, files: int) -> None:
    """Python text in files of log-normal size, 10 kB on average and about 20 to a folder."""
    text, chance = inspect.getsource(argparse).encode() * 20, random.Random(0)
    sizes = [chance.lognormvariate(0, 1) for _ in range(files)]
    scale = 10_000 * files / sum(sizes)
    for number, size in enumerate(sizes):
        start = chance.randrange(90_000)
        repo.write(f"p{number // 400}/m{number // 20}/f{number}.py", text[start : start + int(size * scale)])
    repo.git("add", "--all")


def edit(repo: Repo) -> None:
    with (repo.root / "p0/m0/f0.py").open("a") as file:
        file.write("# one more line\n")


def close_connections(site: Site) -> None:
    for host in reversed(site.hosts("dev")):
        subprocess.run(ssh_command("-O", "exit", host.alias), capture_output=True)


@contextmanager
def far_away(site: Site, repo: Repo) -> Iterator[list[str]]:
    """Puts the slow link in front of the slice's first host, which the others are reached through."""
    repo.execute("true", "--no-sync")
    close_connections(site)
    hosts, port = site.hosts("dev"), site.endpoint.ssh_port
    command = [
        sys.executable,
        "-m",
        "benchmarks.slow_link",
        hosts[0].address,
        str(port),
        str(ROUND_TRIP_SECONDS),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        assert proxy.stdout
        conf = site.stack.folder / "dev.conf"
        rerouted = conf.read_text().replace(f"Port {port}", f"Port {int(proxy.stdout.readline())}", 1)
        conf.write_text(rerouted)
        ssh_config.assemble()
        try:
            yield [host.alias for host in hosts]
            assert conf.read_text() == rerouted, "a connection failed, and the retry went round the slow link"
        finally:
            close_connections(site)
            proxy.kill()


def shell(repo: Repo, script: str) -> Callable[[], object]:
    env = {**os.environ, **repo.env}
    return lambda: subprocess.run(
        ["bash", "-ec", script], cwd=repo.root, env=env, stdin=subprocess.DEVNULL, check=True
    )


def rsync_then_ssh(aliases: list[str], *, multiplexed: bool) -> str:
    plain = ["-S", "none", "-o", "KexAlgorithms=+curve25519-sha256"]  # the + restores OpenSSH's default order
    ssh = shlex.join(ssh_command(*([] if multiplexed else plain)))
    mkdir = "" if multiplexed else f"{ssh} $1 mkdir -p rsynced; "
    rsync = f"rsync -az --from0 --files-from=.git/list -e {shlex.quote(ssh)} . $1:rsynced/"
    return (
        f"git ls-files -zco --exclude-standard >.git/list; one() {{ {mkdir}{rsync}; {ssh} $1 true; }}; "
        f"for host in {shlex.join(aliases)}; do one $host & pids+=($!); done; "
        "for pid in ${pids[@]}; do wait $pid; done"
    )


def medians(repo: Repo, *contenders: Callable[[], object]) -> list[float]:
    """In milliseconds. They take turns, so a drift in the machine's speed falls on all alike."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(1 + SAMPLES):
        for contender, times in zip(contenders, samples, strict=True):
            edit(repo)
            started = time.perf_counter()
            contender()
            times.append((time.perf_counter() - started) * 1000)
    return [statistics.median(times[1:]) for times in samples]


def peak_megabytes(repo: Repo, *arguments: str) -> float:
    command = [sys.executable, "-S", "-c", _PEAK_MEMORY, "invoke", *arguments]
    result = subprocess.run(
        command, cwd=repo.root, env={**os.environ, **repo.env}, stdout=subprocess.PIPE, check=True
    )
    return int(result.stdout.split()[-1]) / 1024


def faster(case: str, ours: float, baseline: str, theirs: float, factor: float) -> None:
    ratio = theirs / ours
    row(
        case,
        f"{ours:.0f} ms",
        f"{baseline}, {theirs:.0f} ms",
        f"{ratio:.1f}x faster",
        f"{factor}x",
        ratio >= factor,
    )


def one_host(repo: Repo, aliases: list[str]) -> None:
    fill(repo, 5000)
    ours, plain, multiplexed = medians(
        repo,
        shell(repo, "invoke execute --cmd true"),
        shell(repo, rsync_then_ssh(aliases, multiplexed=False)),
        shell(repo, rsync_then_ssh(aliases, multiplexed=True)),
    )
    repo.run("sync")
    assert tree(repo.remote("dev")) == tree(repo.root)
    faster("`execute`, 1 host", ours, "plain rsync + ssh", plain, 4)
    faster("`execute`, 1 host", ours, "multiplexed rsync + ssh", multiplexed, 1.5)


def watch(repo: Repo, alias: str) -> None:
    watching = repo.start("watch", "--cmd", "echo ran; sleep 600")
    read_until(watching.stdout, "ran")
    ours, bare = [], []
    for _ in range(SAMPLES):
        started = time.perf_counter()
        subprocess.run(ssh_command(alias, "true"), stdin=subprocess.DEVNULL, check=True)
        bare.append((time.perf_counter() - started) * 1000)
        time.sleep(random.uniform(0.2, 0.3))
        started = time.perf_counter()
        edit(repo)
        read_until(watching.stdout, "ran")
        ours.append((time.perf_counter() - started) * 1000)
    watching.send_signal(signal.SIGINT)
    watching.wait()
    mine, theirs = statistics.median(ours), statistics.median(bare)
    baseline = f"multiplexed `ssh host true`, {theirs:.0f} ms"
    row(
        "`watch`, save to output",
        f"{mine:.0f} ms",
        baseline,
        f"{mine / theirs:.1f}x the time",
        "3x",
        mine <= 3 * theirs,
    )


def many_files(small: Repo, large: Repo) -> None:
    fill(large, 50_000)
    memory = peak_megabytes(large, "sync")
    edit(large)
    memory = max(memory, peak_megabytes(large, "execute", "--cmd", "true"))

    def edit_and_execute_small() -> None:
        edit(small)
        small.execute("true")

    ours, before = medians(large, shell(large, "invoke execute --cmd true"), edit_and_execute_small)
    result, met = f"{ours / before:.1f}x the time", ours <= 10 * before and memory < 150
    row(
        "50,000 files, 500 MB",
        f"{ours:.0f} ms, {memory:.0f} MB",
        f"5,000 files, {before:.0f} ms",
        result,
        "10x, 150 MB",
        met,
    )


def one_large_file(repo: Repo) -> None:
    subprocess.run("head -c 2000000000 /dev/urandom >large", shell=True, cwd=repo.root, check=True)
    started = time.perf_counter()
    memory = peak_megabytes(repo, "sync")
    took = time.perf_counter() - started
    subprocess.run(["cmp", repo.root / "large", repo.remote("dev") / "large"], check=True)
    row("one 2 GB file", f"{took:.0f} s, {memory:.0f} MB", "", "identical copy", "150 MB", memory < 150)


def sixteen_hosts(repo: Repo, aliases: list[str]) -> None:
    fill(repo, 5000)
    execute = shell(repo, "invoke execute --worker all --cmd true")
    ours, theirs = medians(repo, execute, shell(repo, rsync_then_ssh(aliases, multiplexed=True)))
    faster("`execute --worker all`, 16 hosts", ours, "parallel multiplexed rsync + ssh", theirs, 3)


def sixty_four_hosts(site: Site, repo: Repo) -> None:
    answered, started = 0, time.perf_counter()
    for _ in range(3):
        close_connections(site)
        answered += repo.execute("echo ok", "--worker", "all").stdout.count("ok")
    took = (time.perf_counter() - started) / 3
    row(
        "64 hosts behind one jump host, cold, 3 times",
        f"{took:.1f} s each",
        "",
        f"{answered} of 192 connected",
        "all",
        answered == 192,
    )


@contextmanager
def slice_of(kind: str) -> Iterator[tuple[Site, Repo]]:
    """One at a time: local hosts share /proc, so each would search the others' processes for the chips."""
    with tempfile.TemporaryDirectory() as name:
        isolate(Path(name))
        with Site(Path(name), {"tpustack:slices": {"dev": {"type": kind}}}) as site:
            yield site, site.workspace(Path(name))


def main(parts: list[str]) -> None:
    print("| Case | tpustack | Baseline | Result | Target |\n|---|---|---|---|---|")
    if "1" in parts:
        with slice_of("v6e-4") as (site, repo), far_away(site, repo) as aliases:
            one_host(repo, aliases)
            watch(repo, aliases[0])
            if "large" in parts:
                many_files(repo, site.workspace(site.folder))
                one_large_file(site.workspace(site.folder))
    if "16" in parts:
        with slice_of("v6e-64") as (site, repo), far_away(site, repo) as aliases:
            sixteen_hosts(repo, aliases)
    if "64" in parts:
        with slice_of("v6e-256") as (site, repo), far_away(site, repo):
            sixty_four_hosts(site, repo)


if __name__ == "__main__":
    main(sys.argv[1:] or ["1", "large", "16", "64"])
