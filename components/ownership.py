"""The stack's id. On `destroy` it also removes requests that an interrupted `up` never recorded."""

from dataclasses import dataclass, field
from typing import Any

import pulumi

from tpustack.components.foundation import Foundation
from tpustack.providers.ownership import OwnershipProvider


@dataclass(frozen=True)
class OwnershipArgs:
    foundation: Foundation
    zones: list[str]  # where slices are requested through the TPU API
    # Each has `name`, `protect` and `allowReplace`. A slice's key is its first name, a pool's its cloud name.
    slices: dict[str, dict[str, Any]] = field(default_factory=dict)
    pools: dict[str, dict[str, Any]] = field(default_factory=dict)
    zones_by_api: dict[str, list[str]] = field(default_factory=dict)  # the same for the other APIs


class _StackId(pulumi.dynamic.Resource, module="tpustack", name="StackId"):
    pass


class Ownership(pulumi.ComponentResource):
    def __init__(self, name: str, args: OwnershipArgs, *, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("tpustack:cloud:Ownership", name, None, opts)
        foundation = args.foundation
        props = {
            "project": foundation.project,
            "localFolder": foundation.local_folder,
            "zones": args.zones,
            "slices": args.slices,
            "pools": args.pools,
            "personal": foundation.expiry_account is not None,
            "zonesByApi": args.zones_by_api or None,
            "computeEngine": foundation.expires_groups or None,
        }
        # After the foundation, so that stray slices are deleted before the network that they sit in.
        options = pulumi.ResourceOptions(parent=self, depends_on=foundation.resources)
        self.stack_id: pulumi.Output[str] = _StackId(OwnershipProvider(), name, props, options).id
        self.register_outputs({})
