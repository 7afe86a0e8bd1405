"""The runner's main loop: one session, from the greeting until the client goes away."""

from __future__ import annotations

import os
import queue
import select
import signal
import time

from . import layout, lease, processes
from .attached import AttachedJob, in_background
from .job import LoginEnvironment
from .mirror import Mirror, choose_folder
from .tpu_lock import TpuLock
from .wire import GREETING, Channel, Refusal, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict

    Message = Dict[str, Any]


class Session:
    """Each `on_` method handles the message of that name."""

    def __init__(self) -> None:
        self._link_timeout = 60.0
        self._lease_id = ""
        self._moved: dict[str, str] = {}  # from the folder that the client names to the one that is used
        self._channel = Channel(self._read, lambda data: write_all(1, data))
        self._inbox: queue.Queue[Message | None] = queue.Queue(maxsize=32)
        self._lock = TpuLock()
        self._login: LoginEnvironment | None = None
        self._mirror: Mirror | None = None
        self._attached: AttachedJob | None = None

    def serve(self) -> None:
        write_all(1, GREETING)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        in_background(self._listen)
        try:
            for message in iter(self._inbox.get, None):
                getattr(self, "on_" + message["op"])(message)
        except (Refusal, OSError) as error:
            self._clean_up()
            self._channel.send("error", message=str(error), kind=getattr(error, "kind", "error"))
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        self._stop("link")
        self._lock.release()
        if self._mirror:
            mirror, self._mirror = self._mirror, None
            try:
                mirror.finish(None)
            except OSError:  # a full disk; the record from the start of the sync still holds
                return

    def _read(self, size: int) -> bytes:
        """Silence counts as the end: a dead link sends no EOF, and a live client sends pings."""
        return os.read(0, size) if select.select([0], [], [], self._link_timeout)[0] else b""

    def _listen(self) -> None:
        try:
            while True:
                message = self._channel.receive()
                if message["op"] == "hello":
                    self._link_timeout = message["link_timeout"]
                if message["op"] != "ping":
                    self._inbox.put(message)
        except (EOFError, OSError):
            self._inbox.put(None)
            time.sleep(2)
            # The main thread is stuck writing to the dead link, or following a log.
            self._stop("link")
            os._exit(1)

    def _on_signal(self, *_: object) -> None:
        if not self._attached or self._attached.job.gone.is_set():
            raise Refusal("The run was stopped on the host.")
        in_background(self._stop, "signal")

    def _stop(self, by: str) -> None:
        if self._attached:
            self._attached.job.stop(by)

    def on_hello(self, message: Message) -> None:
        expected, _, self._lease_id = message["identity"].partition("#")
        found, self._moved = layout.read(layout.IDENTITY), {}
        if found and expected and found != expected:
            raise Refusal(f"it belongs to {found}, not to {expected}", "identity")
        self._check_lease(wants_tpu=False)

    def _check_lease(self, wants_tpu: bool) -> None:
        held = lease.current()
        if self._lease_id and self._lease_id != (held and held["id"]):
            raise Refusal("the lease has ended", "identity")
        if held and wants_tpu and not self._lease_id:
            raise Refusal(lease.describe(held), "busy")

    def on_workspace(self, message: Message) -> None:
        usual = _in_home(message["folder"])
        chosen = choose_folder(usual, message["owner"], message["take_over"])
        if chosen != usual and not os.path.exists(chosen):
            self._channel.send("notice", text=f"{usual} mirrors another workspace, so this one uses {chosen}")
        self._moved = {usual: chosen}

    def _path(self, named: str) -> str:
        path = _in_home(named)
        for usual, chosen in self._moved.items():
            if (path + "/").startswith(usual + "/"):
                return chosen + path[len(usual) :]
        return path

    def on_begin(self, message: Message) -> None:
        """Takes the lock and looks at the folder. The client goes on only if every host agrees."""
        self._attached = None
        if self._login:  # the daemons that a profile starts must not become ours
            processes.become_subreaper(False)
        self._login = LoginEnvironment() if message["command"] is not None else None
        mirror = self._mirror = Mirror(self._path(message["folder"])) if message["folder"] else None
        looking = mirror and in_background(mirror.look_for_edits)
        if message["lock"] and self._lock.acquire(message["command"]):
            self._channel.send("notice", text="cleared a stale libtpu lockfile")
        self._check_lease(wants_tpu=message["lock"])  # after the lock, which a new lease looks at
        reply: Message = {}
        if mirror and looking:
            looking.join()
            reply.update(workspace=mirror.workspace, manifest_id=mirror.manifest_id, stale=mirror.stale)
        self._channel.send("ready", **reply)
        if self._login:  # while the reply travels
            self._login.get()
            processes.become_subreaper()

    def on_manifest(self, _: Message) -> None:
        assert self._mirror
        self._channel.send("manifest", files={path: entry[0] for path, entry in self._mirror.files.items()})

    def on_plan(self, message: Message) -> None:
        assert self._mirror
        self._mirror.start(message["workspace"], message["delete"], message["write"])

    def on_file(self, message: Message) -> None:
        assert self._mirror
        self._mirror.receive(message)

    def on_commit(self, message: Message) -> None:
        assert self._mirror
        self._mirror.finish(message["manifest_id"])
        self._mirror.report_displaced(lambda text: self._channel.send("notice", text=text))
        if message["confirm"]:
            self._channel.send("synced")

    def on_run(self, message: Message) -> None:
        assert self._login
        cwd = self._path(message["cwd"])
        env = {**self._login.get(), "PWD": cwd, "PYTHONUNBUFFERED": "1", **message["env"]}
        request = {**message, "cwd": cwd, "env": env}
        if message["detach"]:
            from . import detached

            detached.start(request, self._lock)
            self._channel.send("exit", status=0, stopped_by=None)
        else:
            self._attached = AttachedJob(request, self._channel, self._lock)

    def on_input(self, message: Message) -> None:
        if self._attached:
            self._attached.write(message["data"])

    def on_resize(self, message: Message) -> None:
        if self._attached:
            self._attached.resize(*message["size"])

    def on_stop(self, _: Message) -> None:
        self._stop("client")
        if self._attached:  # a `begin` may follow at once
            self._attached.supervisor.join()

    def on_query(self, message: Message) -> None:
        from .queries import Queries

        arguments = {
            key: self._path(at) if key == "folder" else at for key, at in message["arguments"].items()
        }
        answer = getattr(Queries(self._channel), message["name"])(**arguments)
        self._channel.send("answer", value=answer)


def _in_home(path: str) -> str:
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))


def main() -> None:
    try:
        Session().serve()
    except BrokenPipeError:
        pass
    os._exit(0)  # the threads that read from the link would hold up a normal exit
