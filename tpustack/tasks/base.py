"""What all tasks share: their flags, and how they fail."""

import functools
import gc
import inspect
import os
import shlex
import sys
from collections.abc import Callable
from typing import Any

from invoke import Argument, Context, Exit, Task

from tpustack.clock import parse_duration
from tpustack.config.workspace import find_workspace
from tpustack.errors import BROKEN_PIPE_STATUS, INTERRUPTED_STATUS, ConfigError, TerminalClosed, TpustackError
from tpustack.slices.directory import Directory
from tpustack.slices.selection import Selection
from tpustack.state.stack import Stack
from tpustack.tasks import console
from tpustack.tasks.command_line import after_dashes

_SHORT_FLAGS = {"stack": "s", "env": "e"}
_LISTS = ("env", "exclude")
_SHARED_HELP = {
    "stack": "The Pulumi stack. Needed only if several are up.",
    "tpu_name": "A slice, or `head`. Needed only if there are several slices.",
    "worker": "A host's number, or `all`.",
    "json": "Print JSON.",
    "cmd": "Shell text. Or give the command after `--`, with its quoting kept exactly.",
    "env": "NAME=VALUE, or NAME to pass this shell's value. Repeatable.",
    "sync": "Sync the workspace first.",
    "timeout": "How long to wait, such as 90s or 2h.",
}


class _Task(Task[Any]):
    unless: str | None = None

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        arguments = super().get_arguments(ignore_unknown_help=True)
        for argument in arguments if self.unless in sys.argv else ():
            argument.positional = False
        return arguments

    def arg_opts(self, name: str, default: str, taken_names: set[str]) -> dict[str, Any]:
        """invoke's own short flags depend on the order of the parameters, and can take -h."""
        options = super().arg_opts(name, default, taken_names)
        options["names"] += _SHORT_FLAGS.get(name, "")
        self.help[name] = options["help"]  # which invoke has just taken out
        return options

    @property
    def flags(self) -> list[str]:
        return list(self.argspec(self.body).parameters)


def task(
    *, positional: str | None = None, unless: str | None = None, **help: str
) -> Callable[[Callable[..., Any]], Task[Any]]:
    """`help` has the text of each flag that is not shared. The body's return value is the exit status.

    invoke has no optional positional argument, so `positional` counts as one only if `unless` is not typed.
    """

    def decorate(body: Callable[..., int | None]) -> Task[Any]:
        flags = list(inspect.signature(body).parameters)[1:]

        @functools.wraps(body)
        def guarded(context: Context, **arguments: Any) -> None:
            gc.freeze()  # collecting what invoke has imported costs 30 ms, most of it at exit
            try:
                if context.config.run.dry:  # invoke accepts --dry for any task, and then runs it
                    if "dry" not in flags:
                        raise ConfigError("This task has no --dry, so nothing was done.")
                    arguments["dry"] = True
                status = body(context, **arguments)
            except TpustackError as error:
                raise Exit(f"error: {error}", error.exit_code) from None
            except BrokenPipeError:
                os._exit(BROKEN_PIPE_STATUS)
            except OSError as error:
                raise Exit(f"error: {error}", 1) from None
            except KeyboardInterrupt:
                raise Exit(code=INTERRUPTED_STATUS) from None
            except TerminalClosed as closed:
                raise Exit(code=128 + closed.args[0]) from None
            if status:
                raise Exit(code=status)

        defined = _Task(
            guarded,
            positional=[positional] if positional else [],
            iterable=[flag for flag in flags if flag in _LISTS],
            auto_shortflags=False,
            help={flag: help.get(flag) or _SHARED_HELP[flag] for flag in flags},
        )
        defined.unless = unless
        return defined

    return decorate


def select(stack: str | None, tpu_name: str | None = None, worker: str | None = None) -> Selection:
    workspace = find_workspace()
    directory = Directory(Stack(workspace.project_dir, stack or workspace.stack, console.say))
    return Selection(workspace, directory, console.write, tpu_name, worker)


def command_text(cmd: str | None) -> str:
    argv = after_dashes()
    if bool(cmd and cmd.strip()) == bool(argv):
        raise ConfigError('Give the command once: either --cmd "shell text", or -- program arguments.')
    return shlex.join(argv) if argv else str(cmd)


def seconds(flag: str, value: str) -> int:
    try:
        return parse_duration(value)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None


def number(flag: str, value: str, least: int, most: int) -> int:
    if not (value.isdecimal() and len(value) <= len(str(most)) and least <= int(value) <= most):
        raise ConfigError(f"{flag} takes a number from {least} to {most}, not {value[:20]}.")
    return int(value)
