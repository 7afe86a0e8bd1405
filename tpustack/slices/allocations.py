"""Getting, holding and picking an allocation, whatever its tenure."""

import secrets
from contextlib import suppress
from dataclasses import replace

from tpustack import catalog, clock, names, prices
from tpustack.backends import project_api
from tpustack.backends.scheduler_api import LONGEST_DELAY_SECONDS
from tpustack.errors import CloudError, ConfigError, NotReady, SliceLost, TpustackError
from tpustack.model import Slice
from tpustack.slices import gate, hosts
from tpustack.slices.directory import Directory
from tpustack.slices.tenures.leased import lease_idle
from tpustack.slices.tenures.personal import NameTaken, Personal, require_guard
from tpustack.state.inventory import Inventory
from tpustack.text import without_repeats


def free_name(inventory: Inventory, typed: str) -> str:
    name = names.valid_name(typed)
    if name in (names.HEAD, *inventory.slices, *inventory.workloads):
        raise ConfigError(f"The stack itself uses the name {name}. Pick another --tpu-name.")
    return name


def checked_ttl(seconds: int) -> int:
    if not 60 <= seconds <= LONGEST_DELAY_SECONDS:
        raise ConfigError(f"--ttl goes from 1m to {LONGEST_DELAY_SECONDS // 86400}d. `extend` can renew it.")
    return seconds


def idle_timeout(inventory: Inventory, typed: int | None) -> int | None:
    if typed and not inventory.watchdog_bucket:
        raise ConfigError(
            f"--idle needs a watchdog, and stack {inventory.stack} has none. Nothing was allocated. "
            "Add `tpustack:personal: {idleTimeout: 0}` to it, and run `pulumi up`."
        )
    return (inventory.settings.idle_timeout if typed is None else typed) or None


def tpu_type(inventory: Inventory, typed: str | None) -> str:
    if typed:
        try:
            return catalog.accelerator(typed).name
        except ValueError as error:
            raise ConfigError(f"--tpu-type: {error}") from None
    types = sorted({each.type for each in inventory.slices.values()})
    if len(types) != 1:
        have = f"several types: {', '.join(types)}" if types else "no slice to take the type from"
        raise ConfigError(f"Stack {inventory.stack} has {have}. Give --tpu-type.")
    return types[0]


def zones(inventory: Inventory, tpu: str, typed: str | None) -> list[str]:
    """By default, where the stack has that type already, or else its own zone."""
    settings = inventory.settings
    chosen = list(dict.fromkeys(filter(None, (zone.strip().lower() for zone in (typed or "").split(",")))))
    for zone in chosen:
        if names.region_of(zone) not in settings.subnets:
            raise ConfigError(
                f"--zone: {zone} is not a zone in the stack's network, which covers "
                f"{', '.join(settings.subnets)}. Add its region under tpustack:network.regions."
            )
    return chosen or [
        next((each.zone for each in inventory.slices.values() if each.type == tpu), settings.zone)
    ]


def refuse_far_zones(inventory: Inventory, chosen: list[str]) -> None:
    """A bucket that cannot be looked at is taken to be in the stack's own region."""
    own_region = names.region_of(inventory.settings.zone)
    for bucket in inventory.settings.buckets:
        locations = project_api.bucket_locations(inventory.cloud, bucket) or [own_region]
        if far := [zone for zone in chosen if not project_api.is_near(zone, locations)]:
            raise ConfigError(
                f"The bucket {bucket} is in {', '.join(locations)}, so every gigabyte that {far[0]} reads or "
                "writes is billed. Leave that zone out, or consent with --allow-cross-region."
            )


def lenders(inventory: Inventory, tpu: str, in_zones: list[str] | None) -> list[Slice]:
    alike = [each for each in inventory.slices.values() if each.ray and (each.type, each.count) == (tpu, 1)]
    return [each for each in alike if not in_zones or each.zone in in_zones]


def allocate(
    directory: Directory,
    name: str,
    tpu: str,
    capacity: str,
    zones: list[str],
    ttl: int,
    timeout: int,
    lenders: list[Slice],
    idle_timeout: int | None = None,
) -> Slice:
    """Leases an idle one of `lenders`, or else requests a personal slice."""
    stack = directory.stack
    require_guard(stack, stack.state or stack.read_state())
    directory.refresh()
    if rival := stack.known.read().get(name):
        raise NameTaken(name, rival)
    who = {
        "user": stack.known.me.user,
        "account": stack.known.me.account,
        "allocation_id": secrets.token_hex(4),
    }
    wanted = Slice(name, "", zones[0], tpu, capacity=capacity, tenure=names.PERSONAL, **who)  # type: ignore[arg-type]
    if granted := lease_idle(stack, lenders, wanted, ttl):
        risk = " It is a spot slice, so it can be preempted at any time." * (granted.capacity == "spot")
        stack.report(
            f"Leased {granted.lent_by}, an idle {tpu}. It is out of Ray, and costs nothing more.{risk}"
        )
        # A lease and a personal slice are recorded in different places, so both racers look again.
        if [each.name for each in directory.refresh()].count(name) > 1:
            release(directory, granted)
            raise NameTaken(name)
    else:
        accelerator = catalog.accelerator(tpu)
        price = prices.format_price(
            max(prices.chip(accelerator, each) for each in zones) * accelerator.chips, capacity
        )
        stack.report(
            f"Requesting a {tpu} ({capacity}) in {', '.join(zones)}: {price} an hour, "
            f"for at most {clock.format_duration(ttl)}."
            + (f" It is released after {clock.format_duration(idle_timeout)} idle." if idle_timeout else "")
        )
        granted = Personal(stack, replace(wanted, idle_timeout=idle_timeout)).allocate(zones, ttl, timeout)
    stack.known.add(granted)
    return granted


def hold(directory: Directory, held: Slice) -> None:
    """Returns when the allocation has ended elsewhere. A lost slice is reported, and may yet be healed."""
    warn = without_repeats(directory.stack.report)
    while True:
        clock.sleep(2 if directory.stack.inventory.cloud.emulator else 60)
        try:
            found, silent = directory.tenure(held).allocations(directory.stack)
            now = directory.stack.known.now()
            live = [
                each
                for each in found
                if each.allocation_id == held.allocation_id and not each.has_expired(now)
            ]
            if not live and held.lent_by in silent:
                raise silent[held.lent_by]
            if not live:
                return directory.forget(held)
            directory.stack.known.add(held := live[-1])
            directory.raise_if_lost(held)
        except TpustackError as error:
            warn(str(error))


def choose(directory: Directory, typed: str | None, *, others_too: bool) -> Slice | None:
    """The named allocation, or the user's only one, as the cloud has it now."""
    stack = directory.stack
    try:
        stack.refresh()
    except (TpustackError, OSError) as error:  # all that Pulumi adds is which cloud to ask
        if isinstance(error, ConfigError):
            raise
        stack.report(f"warning: Going by this machine's copy of stack {stack.inventory.stack}. {error}")
    if typed in stack.inventory.groups:
        raise ConfigError(
            f"{typed} is declared in the stack's config, and lives until it is removed from there."
        )
    directory.refresh()
    found = (
        list(filter(None, [stack.known.read().get(names.valid_name(typed))])) if typed else directory.mine()
    )
    if len(found) > 1:
        raise ConfigError(
            f"You have several: {', '.join(each.name for each in found)}. Pick one with --tpu-name."
        )
    for lender, silence in () if found else directory.silent.items():
        raise CloudError(f"Cannot tell whether {lender} is leased to you. {silence}")
    for each in found:
        gate.require_consent(each, stack.known.me, force=others_too)
    return found[0] if found else None


def runs_on(directory: Directory, slice_: Slice) -> list[dict[str, object]]:
    """What holds its TPUs, and would end with its release."""
    tenure = directory.tenure(slice_)
    with suppress(SliceLost, NotReady):
        if tenure.release_ends_runs:
            return [
                each for answer in hosts.ask(tenure, slice(None), "holders") for each in answer["holders"]
            ]
    return []


def release(directory: Directory, slice_: Slice, grace: float = 5) -> str:
    outcome = directory.tenure(slice_).release(grace)
    directory.forget(slice_)
    return outcome
