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
        # IAM cannot narrow this to one slice, or to one stack.
        role = gcp.projects.IAMCustomRole(
            name,
            project=args.project,
            # For weeks after a `destroy`, a role's id can be neither restored nor used again.
            role_id=pulumi.Output.concat("tpustack_expiry_", random_id(name, parent=self)),
            title=f"tpustack {args.cloud_name}",
            permissions=["compute.instanceGroupManagers.delete"] * args.expires_groups + ["tpu.nodes.delete"],
            opts=child,
        )
        gcp.projects.IAMMember(
            name, project=args.project, role=role.name, member=member_of(self.email), opts=child
        )
        self.register_outputs({})
