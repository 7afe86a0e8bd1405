"""The tasks as invoke takes them."""

import functools
import inspect
import sys
from typing import Any

from invoke import Argument, Collection, Context, Exit, Task

from tpustack.errors import ConfigError
from tpustack.tasks import allocations, command_line, inner_loop, ray, runs, slices, start
from tpustack.tasks.base import LIST_FLAGS, SHORT_FLAGS, Definition


class _Task(Task[Any]):
    def __init__(self, definition: Definition) -> None:
        @functools.wraps(definition.body)
        def body(context: Context, **arguments: Any) -> None:
            if context.config.run.dry:  # invoke accepts --dry for any task, and then runs it
                if "dry" not in definition.flags:
                    raise Exit("error: This task has no --dry, so nothing was done.", ConfigError.exit_code)
                arguments["dry"] = True
            if status := definition.run(arguments):
                raise Exit(code=status)

        self.flags, self._definition = definition.flags, definition
        super().__init__(
            body,
            positional=[definition.positional] if definition.positional else [],
            iterable=[flag for flag in self.flags if flag in LIST_FLAGS],
            auto_shortflags=False,
            help=dict(definition.help),
        )

    def argspec(self, body: Any) -> inspect.Signature:
        return inspect.signature(self._definition.body)

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        arguments = super().get_arguments(ignore_unknown_help=True)
        typed = {word.partition("=")[0] for word in sys.argv}
        for argument in arguments if typed.intersection(self._definition.unless) else ():
            argument.positional = False
        return arguments

    def arg_opts(self, name: str, default: str, taken_names: set[str]) -> dict[str, Any]:
        """invoke's own short flags depend on the order of the parameters, and can take -h."""
        options = super().arg_opts(name, default, taken_names)
        options["names"] += SHORT_FLAGS.get(name, "")
        self.help[name] = options["help"]  # which invoke has just taken out
        return options


_MODULES = (start, allocations, slices, inner_loop, runs, ray)
namespace = Collection(*(_Task(definition) for module in _MODULES for definition in module.TASKS))
command_line.make_strict(namespace)
