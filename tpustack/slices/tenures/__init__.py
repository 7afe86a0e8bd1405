"""The ways to hold a slice. Each is one module, with one subclass of `Tenure`."""

from tpustack import names
from tpustack.slices.tenures.adopted import Adopted
from tpustack.slices.tenures.base import Tenure
from tpustack.slices.tenures.declared import Declared
from tpustack.slices.tenures.leased import Leased
from tpustack.slices.tenures.personal import Personal
from tpustack.slices.tenures.pods import Pods

TENURES: dict[str, type[Tenure]] = {
    names.DECLARED: Declared,
    names.PERSONAL: Personal,
    names.LEASED: Leased,
    names.ADOPTED: Adopted,
    names.PODS: Pods,
}
