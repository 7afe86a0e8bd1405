"""What a task works on: the flags that all tasks share, with the workspace's defaults behind them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tpustack import names
from tpustack.config.workspace import FILE_NAME, Workspace
from tpustack.errors import ConfigError, suggestion
from tpustack.model import Head, Host, HostGroup, choose_workers
from tpustack.slices.directory import Directory
from tpustack.slices.hosts import transport_for
from tpustack.state.inventory import Inventory, Workload
from tpustack.state.stack import Stack
from tpustack.text import Write
from tpustack.transport.base import Transport
from tpustack.transport.relay import Relay

T = TypeVar("T")


@dataclass(frozen=True)
class Selection:
    workspace: Workspace
    directory: Directory
    write: Write
    tpu_name: str | None = None
    worker: str | None = None

    @property
    def stack(self) -> Stack:
        return self.directory.stack

    @property
    def transport(self) -> Transport:
        """To the one slice that the task works on."""
        return self.transport_to(self.directory.resolve(self.name))

    def transport_to(self, group: HostGroup) -> Transport:
        return transport_for(self.stack, group, forward_agent=self.workspace.forward_agent)

    def report(self, message: str) -> None:
        self.stack.report(message)

    @property
    def name(self) -> str | None:
        """For a task that works on one slice."""
        return self.tpu_name or self.workspace.tpu_name

    def group(self) -> HostGroup:
        """For the same. Once the user has named a shared slice, it can be their default again."""
        group = self.directory.resolve(self.name)
        if self.tpu_name in self.stack.inventory.slices:
            self.stack.known.move_on()
        self.warn_if_not_mine(group.name)
        return group

    def warn_if_not_mine(self, name: str | None) -> None:
        """Where the workspace's file has chosen `name` over the user's own allocation."""
        mine = [each.name for each in self.directory.mine()] if self.name and not self.tpu_name else []
        if mine and name not in mine:
            self.report(
                f"warning: Using {name}, because {FILE_NAME} names it, and not your own "
                f"{mine[0]}. For that, add --tpu-name {mine[0]}."
            )

    def reach(self, attempt: Callable[[list[Host]], T], *, await_boot: bool = True) -> T:
        return self.directory.reach(self.group().name, attempt, await_boot=await_boot)

    def relay_to(self, hosts: list[Host], *, resume: bool = False) -> Relay:
        sessions = self.transport_to(hosts[0].group).open(hosts, self.workspace.link_timeout, resume=resume)
        return Relay(hosts, sessions, self.report)

    def groups(self) -> list[HostGroup]:
        """For a task that covers the whole stack unless told otherwise."""
        inventory = self.stack.inventory
        if self.tpu_name in inventory.workloads:
            return []
        return [self.directory.resolve(self.tpu_name)] if self.tpu_name else list(inventory.groups.values())

    def workloads(self) -> list[Workload]:
        """The same, for what runs on GKE."""
        return [
            each for each in self.stack.inventory.workloads.values() if self.tpu_name in (None, each.name)
        ]

    def ray_cluster(self) -> Workload | None:
        """For a task that talks to one Ray head. None is the head VM."""
        inventory = self.stack.inventory
        if len(choices := self._ray_choices(inventory)) != 1:
            inventory = self.stack.refresh()
            choices = self._ray_choices(inventory)
        if len(choices) == 1:
            return inventory.workloads.get(choices[0])
        if choices:
            raise ConfigError(
                f"There are several Ray clusters: {', '.join(choices)}. Pick one with --tpu-name."
            )
        if everything := [*_head_vm(inventory), *inventory.workloads]:
            raise ConfigError(
                f"{self.tpu_name} is no Ray cluster. {suggestion(str(self.tpu_name), everything)}"
            )
        raise ConfigError(f"Stack {self.stack.name} has no Ray head. Add tpustack:ray, then run `pulumi up`.")

    def chosen(self, hosts: list[Host]) -> list[Host]:
        """For a task that works on one host unless told otherwise."""
        default = None if isinstance(hosts[0].group, Head) else self.workspace.worker
        return [hosts[each] for each in choose_workers(self.worker or default or "0", hosts[0].group)]

    def only_chosen(self, hosts: list[Host], what: str) -> Host:
        first, *others = self.chosen(hosts)
        if others or str(self.worker).lower() == "all":
            raise ConfigError(f"{what} is on one host. Give --worker a number.")
        return first

    def chosen_or_all(self, hosts: list[Host]) -> list[Host]:
        """For a task that works on every host unless told otherwise."""
        return [hosts[each] for each in choose_workers(self.worker or "all", hosts[0].group)]

    def _ray_choices(self, inventory: Inventory) -> list[str]:
        if self.name in inventory.workloads:
            return [str(self.name)]
        if (group := inventory.groups.get(str(self.name))) and group.ray:
            return [names.HEAD]
        if self.tpu_name:
            return []
        lasting = [name for name, each in inventory.workloads.items() if not each.is_job]
        return [*_head_vm(inventory), *lasting] or list(inventory.workloads)


def _head_vm(inventory: Inventory) -> list[str]:
    return [names.HEAD] if inventory.head else []
