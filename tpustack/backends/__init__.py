"""Google's APIs. Each API that grants slices is one `Backend`, and keeps its rules to itself."""

from tpustack import names
from tpustack.backends.base import Backend
from tpustack.backends.compute_engine import ComputeEngine
from tpustack.backends.tpu_api import TpuApi
from tpustack.model import Cloud


def backend_of(cloud: Cloud, api: str | None = None) -> Backend:
    if api == names.COMPUTE_ENGINE:
        return ComputeEngine(cloud)
    return TpuApi(cloud, is_alpha=api == names.TPU_ALPHA_API)
