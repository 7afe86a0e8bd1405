"""The watchdog on the local cloud: the same program, every few seconds."""

import pulumi

from tpustack.components.watchdog import WatchdogArgs
from tpustack.providers.local import LocalWatchdogProvider
from tpustack.watchdog import packing


class _Job(pulumi.dynamic.Resource, module="tpustack", name="LocalWatchdog"):
    pass


class LocalWatchdogJob(pulumi.ComponentResource):
    def __init__(self, name: str, args: WatchdogArgs, *, opts: pulumi.ResourceOptions | None = None) -> None:
        super().__init__("tpustack:local:WatchdogJob", name, None, opts)
        props = {
            "project": args.foundation.project,
            "localFolder": args.foundation.local_folder,
            "bucket": args.bucket,
            "arguments": packing.ARGUMENTS,
            "variables": args.settings.apply(lambda each: packing.variables({**each, "firstPause": 2})),
        }
        _Job(LocalWatchdogProvider(), name, props, pulumi.ResourceOptions(parent=self))
        self.register_outputs({})
