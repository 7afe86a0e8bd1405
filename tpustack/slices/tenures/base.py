"""What every tenure can be asked."""

from abc import ABC, abstractmethod
from functools import cached_property

from tpustack.backends import backend_of, google
from tpustack.backends.base import Backend, Request
from tpustack.errors import ConfigError, NotReady, SliceLost, TpustackError
from tpustack.model import Route, Slice
from tpustack.slices import requests
from tpustack.state.stack import Stack

Silent = dict[str, TpustackError]  # the slices that could not be asked who has them


class Tenure(ABC):
    has_startup_script = True
    has_its_own_row = True  # in `status`
    release_ends_runs = True
    at_deadline = "is deleted"

    def __init__(self, stack: Stack, slice_: Slice) -> None:
        self.stack, self.group = stack, slice_

    @classmethod
    def allocations(cls, stack: Stack) -> tuple[list[Slice], Silent]:
        """Everyone's, as they are now. One that has expired may be among them."""
        return [], {}

    @property
    @abstractmethod
    def identity(self) -> str:
        """What the runner must find on each host."""

    @abstractmethod
    def release(self, grace: float) -> str:
        """Returns what became of the slice."""

    @abstractmethod
    def heal(self, timeout: int) -> bool:
        """Replaces it if it is lost, and says whether it was."""

    def extend(self, ttl: int) -> Slice:
        """Leaves at least `ttl` from now. It never shortens."""
        raise ConfigError(f"{self.group.name} is {self.group.tenure}, so it has no deadline.")

    def wake(self) -> None:  # noqa: B027
        """Brings up hosts that exist only while they are used."""

    @cached_property
    def backend(self) -> Backend:
        return backend_of(self.stack.inventory.cloud)

    def request(self) -> Request | None:
        return requests.find(
            self.backend, self.group.zone, self.group.cloud_name, self.stack.inventory.stack_id
        )

    @property
    def remedy(self) -> str:
        return f"Replace it with `tpustack heal --tpu-name {self.group.name}`."

    def require_granted(self) -> None:
        """Raises SliceLost, or NotReady while it is queued."""
        request = self.request()
        if request is None or request.phase.is_dead:
            if self.group.deadline and self.group.has_expired(google.now()):
                raise SliceLost.expired(self.group.name)
            state = request.summary if request else "deleted"
            raise SliceLost(f"Slice {self.group.name} is lost: {state}. {self.remedy}", state=state)
        if request.phase.is_pending:
            raise NotReady(self.group.name, request.phase)

    def routes(self, public_key: str) -> list[Route]:
        self.require_granted()
        return self.backend.routes(self.group, public_key)
