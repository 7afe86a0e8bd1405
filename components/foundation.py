"""What a stack's machines stand on, whichever cloud provides it."""

from dataclasses import dataclass, field

import pulumi


@dataclass(frozen=True)
class Foundation:
    project: str
    resources: list[pulumi.Resource]  # in place before any machine, and removed after the last
    local_folder: pulumi.Input[str] | None = None
    network: str | None = None
    subnets: dict[str, str] = field(default_factory=dict)  # by region
    service_account: pulumi.Input[str] | None = None
    expiry_account: pulumi.Input[str] | None = None  # set if the stack can have personal slices
    head_address: pulumi.Input[str] | None = None
    token_secret: pulumi.Input[str] | None = None
    expires_groups: bool = False  # whether personal slices may be on Compute Engine
