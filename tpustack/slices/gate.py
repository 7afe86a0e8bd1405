"""The one place where a slice is deleted. It goes by fresh and definite answers of the cloud alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from tpustack import clock
from tpustack.backends.base import Backend, Phase, Request
from tpustack.errors import CloudError, ConfigError, NoAnswer, TpustackError
from tpustack.model import Person, Slice
from tpustack.text import Report, silent, without_repeats

TIMEOUT_SECONDS = 3 * 3600  # a delete is refused while provisioning, which can last two hours
_MOST_UNANSWERED = 5


class Why(Enum):
    NAMED = auto()  # the user has asked for this very slice to go
    DEAD = auto()  # it was preempted or has failed
    UNCLAIMED = auto()  # neither Pulumi's state nor a live record wants it


class Verdict(Enum):
    ABSENT = auto()  # there is no such request of this stack
    SPARE = auto()  # the reason does not hold, or no longer
    UNPROVEN = auto()  # nothing shows whose it is
    PROTECTED = auto()
    WAIT = auto()
    DELETE = auto()


@dataclass(frozen=True)
class Order:
    zone: str
    name: str  # in the cloud
    why: Why
    on_record: bool  # Pulumi's state or a record of ours names it, which stands in for missing labels
    protected: bool = False
    is_claimed: Callable[[], bool] = lambda: True  # for UNCLAIMED; it must ask afresh


def is_ours(request: Request, stack_id: str, *, on_record: bool) -> bool:
    return request.owner == stack_id if request.owner else on_record


def decide(order: Order, request: Request | None, stack_id: str, *, claimed: bool) -> Verdict:
    if request is None or request.owner not in (None, stack_id):
        return Verdict.ABSENT
    if not is_ours(request, stack_id, on_record=order.on_record):
        return Verdict.UNPROVEN
    if claimed or (order.why is Why.DEAD and not request.phase.is_dead):
        return Verdict.SPARE
    if order.protected and not request.phase.is_dead:
        return Verdict.PROTECTED
    return Verdict.DELETE if request.can_be_deleted else Verdict.WAIT


def require_consent(slice_: Slice, me: Person, *, force: bool) -> None:
    if not (slice_.belongs_to(me) or force):
        raise ConfigError(f"{slice_.name} is {slice_.owner}'s. If you mean it, add --force.")


@dataclass(frozen=True)
class Gate:
    backend: Backend
    stack_id: str
    report: Report = silent

    def delete(self, order: Order, timeout: float = TIMEOUT_SECONDS) -> Verdict:
        """DELETE once the cloud says that it has gone, ABSENT if it was never there, or else SPARE."""
        name, outcome, unanswered, report = order.name, Verdict.ABSENT, 0, without_repeats(self.report)
        for _ in clock.attempts(timeout):
            # The request last, because no API can make a delete depend on what was read before it.
            claimed = order.why is Why.UNCLAIMED and order.is_claimed()
            request = self.backend.get(order.zone, name)
            verdict = decide(order, request, self.stack_id, claimed=claimed)
            if request is None or verdict in (Verdict.ABSENT, Verdict.SPARE):
                return outcome if verdict is Verdict.ABSENT else verdict
            if verdict is Verdict.UNPROVEN:
                raise CloudError(
                    f"Nothing shows that this stack made {name} in {order.zone}. It was left alone."
                )
            if verdict is Verdict.PROTECTED:
                raise TpustackError(
                    f"{name} is protected. To delete it, first run `pulumi up` without `protect`."
                )
            order, outcome = (
                replace(order, on_record=True),
                Verdict.DELETE,
            )  # its labels may go before it does
            is_provisioning = request.phase is Phase.PROVISIONING
            report(
                f"{name} is provisioning, and can be deleted only after that. Waiting."
                if is_provisioning
                else f"Deleting {name}."
            )
            try:
                if verdict is Verdict.DELETE:
                    self.backend.delete(request)
            except NoAnswer:  # never repeated without another look
                if (unanswered := unanswered + 1) == _MOST_UNANSWERED:
                    raise
        raise CloudError(
            f"{name} in {order.zone} is not deleted yet, and may still be billing. Run this again."
        )
