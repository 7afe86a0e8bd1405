"""Google's APIs. Each API that grants slices is one `Backend`, and keeps its rules to itself."""

from tpustack.backends.base import Backend
from tpustack.backends.tpu_api import TpuApi
from tpustack.model import Cloud


def backend_of(cloud: Cloud) -> Backend:
    return TpuApi(cloud)
