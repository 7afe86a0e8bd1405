"""Renders a host's startup script: its settings as quoted variables, then boot.sh."""

import json
import platform
import shlex
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from tpustack import names
from tpustack.catalog import Accelerator
from tpustack.config.stack import StackConfig

SCRIPT_KEY = "startup-script"
UV_VERSION = "0.13.15"
LOCAL_RAY_VERSION = "2.61.0"  # what every host of a local cloud has


@dataclass(frozen=True)
class RayCluster:
    version: str
    head_address: str
    token_secret: str  # the secret's name in Secret Manager, never its value


@dataclass(frozen=True)
class HostSetup:
    identity: str
    python_version: str
    accelerator: Accelerator | None = None  # None on the head
    ray: RayCluster | None = None
    ray_resources: dict[str, float] = field(default_factory=dict)
    packages: list[str] = field(default_factory=list)
    apt_packages: list[str] = field(default_factory=list)
    user_script: str = ""
    reports_idleness: bool = False
    slice_name: str | None = None  # on Compute Engine, whose metadata may not give it


def ray_requirements(version: str) -> list[str]:
    return [f"ray[default,train]=={version}", "pip"]  # its runtime environments run `python -m pip`


def python_version(config: StackConfig) -> str:
    return platform.python_version() if config.cloud == "local" else config.python.version


def login_metadata(os_login: bool | None) -> dict[str, str]:
    metadata = {"enable-guest-attributes": "TRUE"}  # where hosts publish the keys that we pin
    if os_login is not None:
        metadata[names.OS_LOGIN] = str(os_login).upper()
    return metadata


def render(setup: HostSetup) -> str:
    ray, tpu = setup.ray, setup.accelerator
    chips = {"TPU": tpu.chips_per_host, "tpu_host": 1} if tpu else {}
    script = setup.user_script
    settings = {
        "IDENTITY": setup.identity,
        "UV_VERSION": UV_VERSION,
        "PYTHON_VERSION": setup.python_version,
        "APT_PACKAGES": setup.apt_packages,
        "REQUIREMENTS": (ray_requirements(ray.version) if ray else []) + setup.packages,
        "SLICE_NAME": setup.slice_name or "",
        "TPU_TYPE": tpu.name if tpu else "",
        "TPU_TOPOLOGY": tpu.topology if tpu else "",
        "HUGEPAGES": "always" if tpu and tpu.generation.name not in ("v2", "v3", "v4") else "",
        "RAY_ROLE": "" if not ray else "worker" if tpu else "head",
        "RAY_HEAD": ray.head_address if ray else "",
        "RAY_RESOURCES": json.dumps({**chips, **setup.ray_resources}, sort_keys=True),
        "TOKEN_SECRET": ray.token_secret if ray else "",
        "USER_SCRIPT": script if not script or script.startswith("#!") else f"#!/bin/bash\n{script}",
        "RAY_NODE_SCRIPT": _file("ray-node.sh"),
        "RAY_UNIT": _file("tpustack-ray.service"),
        "IDLE_SCRIPT": _file("report_idleness.py") * setup.reports_idleness,
        "IDLE_UNIT": _file("tpustack-idle.service") * setup.reports_idleness,
        "DEVICE_RULES": _file("99-tpustack.rules"),
    }
    assignments = [
        f"{name}={shlex.quote(value)}" if isinstance(value, str) else f"{name}=({shlex.join(value)})"
        for name, value in settings.items()
    ]
    return "\n".join(["#!/bin/bash", *assignments, _file("boot.sh")])


@cache
def _file(name: str) -> str:
    return files("tpustack.startup_scripts").joinpath(name).read_text()
