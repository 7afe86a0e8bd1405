"""The Ray head on Compute Engine."""

from dataclasses import dataclass, field
from typing import Self

import pulumi
import pulumi_gcp as gcp

from tpustack.components.machine import HostArgs, MachineArgs
from tpustack.config.stack import HeadConfig


@dataclass(frozen=True, kw_only=True)
class RayHeadArgs(HostArgs):
    """It needs `ray`, `service_account` and `subnetwork`."""

    machine_type: str = HeadConfig().machine_type
    disk_size_gb: int = HeadConfig().disk_size_gb
    after: list[pulumi.Resource] = field(default_factory=list)  # what must be there before it boots

    @classmethod
    def of(cls, args: MachineArgs) -> Self:
        head = args.machine.model_dump(include={"machine_type", "disk_size_gb"})
        return cls(**args.host_values(), **head, after=args.foundation.resources)


class RayHead(pulumi.ComponentResource):
    def __init__(
        self, name: str, args: RayHeadArgs | MachineArgs, *, opts: pulumi.ResourceOptions | None = None
    ) -> None:
        super().__init__("tpustack:gcp:RayHead", name, None, opts)
        head = RayHeadArgs.of(args) if isinstance(args, MachineArgs) else args
        if not (head.ray and head.service_account and head.subnetwork):
            raise pulumi.RunError(f"The Ray head {name} needs `ray`, `service_account` and `subnetwork`.")
        gcp.compute.Instance(
            name,
            project=head.project,
            name=head.cloud_name or head.name,
            zone=head.zone,
            machine_type=head.machine_type,
            boot_disk={
                "initialize_params": {"image": "ubuntu-os-cloud/ubuntu-2204-lts", "size": head.disk_size_gb}
            },
            network_interfaces=[
                {
                    "subnetwork": head.subnetwork,
                    "network_ip": head.ray.head_address,
                    "access_configs": [{}] if head.public_ip else [],
                }
            ],
            # The scope only lets the account's roles decide.
            service_account={"email": head.service_account, "scopes": ["cloud-platform"]},
            shielded_instance_config={"enable_secure_boot": True},
            tags=head.network_tags,
            labels=head.all_labels(),
            # Not metadata_startup_script, where an edit would replace the VM.
            metadata=head.metadata(),
            allow_stopping_for_update=True,
            opts=pulumi.ResourceOptions(
                parent=self,
                depends_on=head.after,
                delete_before_replace=True,  # the old head has to give up the name and the address
                ignore_changes=['metadata["ssh-keys"]'],  # each user's tasks add their own key
            ),
        )
        self.register_outputs({})
