"""invoke, as the `tpustack` command."""

import sys

from invoke import Exit, Program

from tpustack import __version__
from tpustack.errors import ConfigError, suggestion
from tpustack.tasks.collection import namespace


class _Program(Program):
    def parse_core(self, argv: list[str] | None) -> None:
        super().parse_core(argv)
        sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)  # see tpustack.tasks

    def parse_tasks(self) -> None:
        for typed in self.core.unparsed[:1]:
            if typed not in namespace.tasks:
                advice = suggestion(typed, namespace.tasks)
                raise Exit(f"error: There is no task {typed}. {advice}", ConfigError.exit_code)
        super().parse_tasks()

    def print_help(self) -> None:
        """Without invoke's own flags, which no task here heeds."""
        print("Usage: tpustack TASK [FLAGS]")
        print("       tpustack TASK --help")
        print("       tpustack --version")
        print("       tpustack --print-completion-script bash|zsh|fish\n")
        self.list_tasks()


def run() -> None:
    _Program(name="tpustack", binary="tpustack", version=__version__, namespace=namespace).run()
