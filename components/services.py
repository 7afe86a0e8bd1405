"""The Google APIs that a stack needs."""

from dataclasses import dataclass

import pulumi
import pulumi_gcp as gcp

from tpustack.components.propagation import Propagation


@dataclass(frozen=True)
class ServicesArgs:
    project: str
    services: list[str]  # such as "tpu"


class Services(pulumi.ComponentResource):
    def __init__(self, name: str, args: ServicesArgs, *, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("tpustack:gcp:Services", name, None, opts)
        enabled = [
            gcp.projects.Service(
                f"{name}-{service}",
                project=args.project,
                service=f"{service}.googleapis.com",
                disable_on_destroy=False,  # other stacks and people use them too
                opts=pulumi.ResourceOptions(parent=self),
            )
            for service in args.services
        ]
        props = {"project": args.project, "services": args.services}
        Propagation(name, props, pulumi.ResourceOptions(parent=self, depends_on=enabled))
        self.register_outputs({})
