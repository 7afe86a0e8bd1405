"""What the inner loop does over any transport. A subclass has a `repo` on a slice with several hosts."""

import json
import signal
import subprocess

import requests

from tests.support.site import read_until
from tests.support.tools import eventually

SERVE = (
    "python3 -u -c 'import http.server as s; s.test(s.SimpleHTTPRequestHandler, port=0, bind=\"127.0.0.1\")'"
)


class TransportContract:
    hosts: int

    def on_all(self, repo, command, *flags, **options):
        return sorted(repo.execute(command, "--worker", "all", *flags, **options).stdout.splitlines())

    def test_every_host_gets_the_files_with_their_modes_and_loses_those_that_are_deleted(self, repo):
        repo.write("bin/run", "#!/bin/sh\necho $TPUSTACK_WORKER $(cat *.txt)\n").chmod(0o755)
        repo.write("a.txt", "a")
        gone = repo.write("b.txt", "b")
        assert self.on_all(repo, "bin/run") == [f"[{each}] {each} ab" for each in range(self.hosts)]
        gone.unlink()
        assert "0 sent, 1 deleted" in repo.run("sync").stdout
        assert self.on_all(repo, "bin/run", "--no-sync") == [
            f"[{each}] {each} a" for each in range(self.hosts)
        ]

    def test_a_command_has_its_input_its_variables_both_outputs_and_its_status(self, repo):
        result = repo.execute(
            'cat; echo "$A" >&2; exit 7', "-e", "A=$(x) y", "--worker", "1", input="in", status=7
        )
        assert (result.stdout, result.stderr.splitlines()[-1]) == ("in", "$(x) y")
        failing = "if [ $TPUSTACK_WORKER = 1 ]; then exit 3; fi; sleep 600"
        assert "was stopped" in repo.execute(failing, "--worker", "all", status=3).stderr

    def test_a_detached_run_holds_the_lock_has_a_record_and_a_log_and_stops(self, repo):
        repo.execute("echo started; sleep 600", "--worker", "all", "--detach")
        assert "sleep 600" in repo.execute("true", status=75).stderr
        eventually(lambda: repo.run("logs", "--source", "run", "--worker", "1").stdout == "started\n")
        run = json.loads(repo.run("runs", "--json").stdout)[-1]
        assert (run["state"], len(run["workers"])) == ("running", self.hosts)
        repo.run("stop")
        assert repo.run("logs", "--run", run["id"], "--follow", status=143).stdout == "started\n"
        repo.execute("true")

    def test_an_interrupt_ends_the_command_and_frees_the_lock(self, repo):
        run = repo.start("execute", "--cmd", "echo started; sleep 600")
        read_until(run.stdout, "started")
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 130
        repo.execute("true")

    def test_watch_runs_again_after_a_save(self, repo):
        repo.write("word", "first\n")
        watch = repo.start("watch", "--cmd", "cat word; sleep 600")
        read_until(watch.stdout, "first")
        repo.write("word", "second\n")
        read_until(watch.stdout, "second")
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 130

    def test_pull_brings_each_hosts_files(self, repo):
        self.on_all(repo, "echo $TPUSTACK_WORKER > made")
        repo.run("pull", "made", "--worker", "all")
        assert (repo.root / "pulled/worker-1/made").read_text() == "1\n"

    def test_connect_opens_a_shell_in_the_remote_folder(self, repo):
        repo.write("here", "found\n")
        repo.run("sync")
        shell = repo.run(
            "connect", "--worker", "1", "-e", "A=b", input="cat here; echo $A; exit 4\n", status=4
        )
        assert shell.stdout.split()[-2:] == ["found", "b"]

    def test_forward_brings_a_port(self, repo):
        repo.write("page", "x" * 300_000)
        server = repo.start("execute", "--no-lock", "--sync", "--cmd", SERVE, stderr=subprocess.DEVNULL)
        port = read_until(server.stdout, "Serving HTTP").partition(" port ")[2].split()[0]
        url = repo.start("forward", port, "--local-port", "0").stdout.readline().strip()
        assert requests.get(f"{url}/page").text == "x" * 300_000
