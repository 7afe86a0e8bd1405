"""The account that Cloud Scheduler deletes expired personal slices as. No VM runs as it."""

from dataclasses import dataclass

import pulumi
import pulumi_gcp as gcp

from tpustack.components.account import Account, AccountArgs, member_of
from tpustack.components.randomness import random_id


@dataclass(frozen=True)
class ExpiryAccountArgs:
    project: str
    cloud_name: str
    expires_groups: bool = False


class ExpiryAccount(pulumi.ComponentResource):
    def __init__(
        self, name: str, args: ExpiryAccountArgs, *, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("tpustack:gcp:ExpiryAccount", name, None, opts)
        child = pulumi.ResourceOptions(parent=self)
        self.email = Account(name, AccountArgs(args.project, args.cloud_name, []), opts=child).email
        self._grant(name, args, "tpustack_expiry_", ["tpu.nodes.delete"])
        # A role of its own, because Pulumi removes that only once the guard has agreed.
        if args.expires_groups:
            rights = ["compute.instanceGroupManagers.delete", "compute.instanceGroups.delete"]
            self._grant(f"{name}-groups", args, "tpustack_groups_", rights)
        self.register_outputs({})

    def _grant(self, name: str, args: ExpiryAccountArgs, prefix: str, permissions: list[str]) -> None:
        """IAM cannot narrow these to one slice, or to one stack."""
        child = pulumi.ResourceOptions(parent=self)
        role = gcp.projects.IAMCustomRole(
            name,
            project=args.project,
            # For weeks after a `destroy`, a role's id can be neither restored nor used again.
            role_id=pulumi.Output.concat(prefix, random_id(name, parent=self)),
            title=f"tpustack {args.cloud_name}",
            permissions=permissions,
            opts=child,
        )
        gcp.projects.IAMMember(
            name, project=args.project, role=role.name, member=member_of(self.email), opts=child
        )
