"""Tasks of the edit-run cycle."""

import os
import time
from pathlib import Path

from invoke import Context

from tpustack.errors import ConfigError, TpustackError, suggestion
from tpustack.tasks import console
from tpustack.tasks.base import command_text, number, select, task
from tpustack.tasks.command_line import after_dashes

_EVERY_HOST = "A host's number. Defaults to `all`."


@task(
    worker=_EVERY_HOST,
    dry="List the changes, and make none.",
    force="Go on even if the workspace is emptied, or the folder is another workspace's.",
)
def sync(
    _: Context,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str | None = None,
    dry: bool = False,
    force: bool = False,
    json: bool = False,
) -> None:
    """Send the workspace, as git sees it, to the hosts."""
    from tpustack.runs import cycle
    from tpustack.runs.plan import Plan

    plans = cycle.sync(select(stack, tpu_name, worker), dry=dry, force=force)
    if json:
        console.print_json(
            [{"worker": host.worker, "send": p.write, "delete": p.delete} for host, p in plans.items()]
        )
        return
    workers: dict[Plan, list[str]] = {}
    for host, plan in plans.items():
        workers.setdefault(plan, []).append(str(host.worker))
    for plan, numbers in workers.items():
        sent, deleted = ("to send", "to delete") if dry else ("sent", "deleted")
        summary = f"{len(plan.write)} {sent}, {len(plan.delete)} {deleted}" if plan else "up to date"
        print(f"{'Worker' if len(numbers) == 1 else 'Workers'} {', '.join(numbers)}: {summary}.")
        for verb, paths in (("send  ", plan.write), ("delete", plan.delete)) if dry else ():
            for path in paths:
                print(f"  {verb} {path if path.isprintable() else ascii(path)}")


@task(detach="Return at once, and leave the command running. See `logs` and `stop`.")
def execute(
    _: Context,
    cmd: str | None = None,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str | None = None,
    env: list[str] | None = None,
    sync: bool = True,
    detach: bool = False,
) -> int:
    """Sync every host, take the TPU, and run a command on worker 0 or on --worker."""
    from tpustack.runs import cycle
    from tpustack.runs.environment import variables_for
    from tpustack.runs.run import Command

    text, selection = command_text(cmd), select(stack, tpu_name, worker)
    name = f"{time.time_ns()}" if detach else None
    variables = variables_for(selection, env or ())
    command = Command(text, selection.workspace.remote_cwd, variables, reads_input=True, detach_as=name)
    status = cycle.execute(selection, command, with_sync=sync)
    if detach and not status:
        console.say("Started. Follow it with `tpustack logs --follow`, and end it with `tpustack stop`.")
    return status


@task()
def watch(
    _: Context,
    cmd: str | None = None,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str | None = None,
    env: list[str] | None = None,
) -> None:
    """Like execute, and again after every save, until Ctrl-C."""
    from tpustack.runs.environment import variables_for
    from tpustack.runs.run import Command
    from tpustack.runs.watch import Watcher

    text, selection = command_text(cmd), select(stack, tpu_name, worker)
    Watcher(
        selection,
        Command(text, selection.workspace.remote_cwd, variables_for(selection, env or ())),
    ).watch()


@task(
    worker="A host's number. Defaults to 0.", shell="Open the shell. Without it, only set up the SSH aliases."
)
def connect(
    _: Context,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str = "0",
    shell: bool = True,
    env: list[str] | None = None,
) -> None:
    """Open a shell in the remote folder, and make `ssh dev-tpu-NAME` work."""
    from tpustack.runs.connect import shell_command
    from tpustack.runs.environment import variables_for

    selection = select(stack, tpu_name, worker)
    command, host = shell_command(selection, variables_for(selection, env or ()) if shell else None)
    try:
        console.say(
            f"For ssh, scp and editors, this host is {selection.transport.name_for_other_tools(host)}."
        )
    except TpustackError as error:
        console.say(f"warning: {error}")
    if shell:
        os.execvp(command[0], command)


@task(worker=_EVERY_HOST)
def setup_env(
    _: Context,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str = "all",
    env: list[str] | None = None,
    sync: bool = True,
) -> int:
    """Install the workspace's environment: `setup` in tpustack.yaml, or `uv sync`."""
    from tpustack.runs.prepare import set_up_environment

    return set_up_environment(select(stack, tpu_name, worker), env or (), with_sync=sync)


@task(
    positional="path",
    unless="--",
    path="A path or a quoted glob, relative to the remote folder. Give several after `--`.",
    to="The local folder. Defaults to pulled/ in the workspace, which git ignores.",
)
def pull(
    _: Context,
    path: str | None = None,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str | None = None,
    to: str | None = None,
) -> None:
    """Fetch files from a host, or into a folder per host with --worker all."""
    from tpustack.runs import pull

    patterns = ([path] if path else []) + after_dashes()
    if not (patterns and all(patterns)):
        raise ConfigError("Name a path or a glob to pull. An empty one is not taken.")
    pull.pull(select(stack, tpu_name, worker), patterns, Path(os.path.expanduser(to)) if to else None)


@task(
    tpu_name="A slice, `head`, a RayCluster or a RayJob. Needed only if there are several.",
    worker="A host's number, or `all`. On GKE, the head pod is the default.",
    source="run, startup or ray. Defaults to the last run, else startup, or on GKE ray.",
    lines="How many of the last lines to show.",
    follow="Go on printing as the log grows.",
)
def logs(
    _: Context,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str | None = None,
    source: str | None = None,
    lines: str = "200",
    follow: bool = False,
) -> None:
    """Show the log of a detached run or a RayJob, of the startup script, or of Ray."""
    from tpustack.runs.logs import SOURCES, show_logs

    if source and source not in SOURCES:
        raise ConfigError(f"--source: there is no {source} log. {suggestion(source, SOURCES)}")
    last = number("--lines", lines, 1, 1_000_000)
    selection = select(stack, tpu_name, worker)
    inventory = selection.stack.inventory
    only_gke = not (selection.name or inventory.groups or selection.stack.known.read())
    if (
        inventory.workloads
        and (selection.name in inventory.workloads or only_gke)
        and (workload := selection.ray_cluster())
    ):
        from tpustack.runs import pod_logs

        pod_logs.show_logs(selection, workload, source, last, follow=follow)
    else:
        show_logs(selection, source, last, follow=follow)


@task(worker=_EVERY_HOST)
def stop(
    _: Context, stack: str | None = None, tpu_name: str | None = None, worker: str | None = None
) -> None:
    """End your own run, and everything that it started."""
    from tpustack.runs import holders

    holders.stop(select(stack, tpu_name, worker))


@task(worker=_EVERY_HOST, force="End whatever holds the TPU, whoever owns it.")
def unlock(
    _: Context,
    stack: str | None = None,
    tpu_name: str | None = None,
    worker: str | None = None,
    force: bool = False,
) -> None:
    """Say what holds the TPU, and clear a stale libtpu lockfile."""
    from tpustack.runs import holders

    holders.unlock(select(stack, tpu_name, worker), force=force)


TASKS = (sync, execute, watch, connect, setup_env, pull, logs, stop, unlock)
