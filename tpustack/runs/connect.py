"""A shell in the remote folder, with the variables that a run has."""

import shlex

from tpustack.model import Host
from tpustack.runs.environment import placement_variables
from tpustack.runs.sync import introduce
from tpustack.slices.selection import Selection


def shell_command(selection: Selection, variables: dict[str, str] | None) -> tuple[list[str], Host]:
    """On a host that has just answered. With no `variables`, no shell follows, and the command is empty."""

    def attempt(hosts: list[Host]) -> tuple[list[str], Host]:
        host = selection.only_chosen(hosts, "A shell")
        with selection.transport.open([host]) as sessions:
            if variables is None:
                sessions.all[0].ask("boot")
                return [], host
            introduce(selection.workspace, sessions.all[0])
            env = placement_variables([host], host) | variables  # in a file there, never as arguments
            file = sessions.all[0].ask("shell_script", folder=selection.workspace.remote_cwd, env=env)
        # Not a login shell: the file has what the profile sets, and a second reading would undo the rest.
        script = f'. {shlex.quote(file)} && exec "${{SHELL:-bash}}"'
        return selection.transport.shell_command(host, f"exec sh -c {shlex.quote(script)}"), host

    return selection.reach(attempt, await_boot=False)
