"""The record of each personal slice, which is also its deadline: made before its request, and removed after.

It is the description of a Cloud Scheduler job. Scheduler cannot make an update depend on what was read, and
a job whose update has failed may never fire. So two more jobs stand by. A spare keeps the deadline while
the main job is updated. A release is a job of its own, which no late update can overwrite.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from tpustack import names
from tpustack.backends import google
from tpustack.backends.scheduler_api import Job, SchedulerApi
from tpustack.errors import CloudError, ConfigError
from tpustack.model import Cloud, Slice
from tpustack.slices.gate import TIMEOUT_SECONDS, Gates
from tpustack.slices.verdict import Order, Verdict, Why
from tpustack.text import Report, silent

VERSION = 2  # a record is written as 1 unless a reader of that would misread it
IN_FLIGHT_SECONDS = 900  # for this long after a record is made, its request may still arrive
_MAIN, _SPARE, _RELEASE = _ROLES = ("", "spare-", "released-")
_KEYS = {  # a description holds 500 characters
    "allocation_id": "id",  # it lasts across zones and heals, each of which has a new cloud name and record
    "cloud_name": "cloudName",
    "idle_timeout": "idle",  # which the watchdog reads
    **{key: key for key in ("name", "user", "account", "type", "capacity", "zone", "deadline")},
    **{key: key for key in ("api", "reservation")},
}
_OPTIONAL = ("account", "idle", "api", "reservation")


@dataclass(frozen=True)
class Record:
    slice: Slice
    created: int
    released: bool
    job: Job

    @property
    def is_live(self) -> bool:
        return not (self.released or self.slice.has_expired(google.now()))

    @property
    def is_racing(self) -> bool:
        return bool(json.loads(self.job.description).get("racing"))

    @property
    def may_yet_arrive(self) -> bool:
        return google.now() < self.created + IN_FLIGHT_SECONDS

    @classmethod
    def of(cls, job: Job) -> "Record":
        """Raises ValueError, KeyError or TypeError if the description is no record."""
        stored = json.loads(job.description)
        if stored["version"] > VERSION:
            raise ConfigError("A newer tpustack has allocated a slice in this stack. Upgrade tpustack.")
        values: dict[str, Any] = {
            field: stored.get(key) if key in _OPTIONAL else stored[key] for field, key in _KEYS.items()
        }
        values["deadline"] = int(values["deadline"])
        slice_ = Slice(**values, tenure=names.PERSONAL)
        return cls(slice_, int(stored["created"]), bool(stored.get("released")), job)

    def job_with(self, **changes: object) -> Job:
        """Keys that a later release has added are kept."""
        return replace(self.job, description=_describe(json.loads(self.job.description) | changes))


class Records:
    def __init__(self, cloud: Cloud, stack_id: str, scheduler_region: str, report: Report = silent) -> None:
        self.gates = Gates(cloud, stack_id, report)
        self._scheduler = SchedulerApi(cloud, scheduler_region)

    def all(self, name: str | None = None) -> list[Record]:
        """Oldest first."""
        found: dict[str, dict[str, Record]] = {}
        for job_id, job in self._scheduler.jobs().items():
            for role in (role for role in _ROLES if job_id.startswith(self._job_id(role, ""))):
                try:
                    record = Record.of(job)
                except (ValueError, KeyError, TypeError):
                    raise CloudError(
                        f"The description of the Cloud Scheduler job {job_id} was edited, and it is a "
                        "slice's record. Undo that, or delete the job and run `tpustack sweep`."
                    ) from None
                found.setdefault(record.slice.cloud_name, {})[role] = record
        records = [each for each in map(_combine, found.values()) if name in (None, each.slice.name)]
        return sorted(records, key=lambda each: each.created)

    def live(self, name: str | None = None) -> list[Record]:
        return [record for record in self.all(name) if record.is_live]

    def add(self, slice_: Slice, expiry_account: str, *, is_racing: bool = False) -> Record:
        stored = {key: value for field, key in _KEYS.items() if (value := getattr(slice_, field))}
        description = _describe(
            {**stored, "created": int(google.now()), "released": False, "racing": is_racing}
        )
        url = self.gates(slice_.api).backend.delete_url(slice_.zone, slice_.cloud_name)
        job = Job(description, url, expiry_account)
        self._scheduler.create(self._job_id(_MAIN, slice_.cloud_name), job, stored["deadline"])
        return Record.of(job)

    def move_deadline(self, record: Record, deadline: int, **changes: object) -> None:
        """If this fails or is cut short, the spare stays, and the slice goes at either deadline."""
        cloud_name, job = record.slice.cloud_name, record.job_with(deadline=deadline, **changes)
        self._scheduler.create(self._job_id(_SPARE, cloud_name), job, deadline)
        updated = self._scheduler.update(self._job_id(_MAIN, cloud_name), job.description, deadline)
        if updated and not updated.is_enabled:
            raise CloudError(
                f"Resume the Cloud Scheduler job {self._job_id(_MAIN, cloud_name)}, and try again."
            )
        self._scheduler.delete(self._job_id(_SPARE, cloud_name))

    def remove(self, slice_: Slice) -> None:
        """Only for a request that is gone and cannot come, or one that was never made."""
        for role in _ROLES:
            self._scheduler.delete(self._job_id(role, slice_.cloud_name))

    def withdraw(self, record: Record) -> None:
        """From here on, the cloud deletes it by itself."""
        cloud_name = record.slice.cloud_name
        self._scheduler.create(self._job_id(_RELEASE, cloud_name), record.job_with(released=True), 0)
        self._scheduler.delete(self._job_id(_MAIN, cloud_name))

    def release(self, record: Record, *, settled: bool = False, timeout: float = TIMEOUT_SECONDS) -> None:
        """Deletes the request and checks that it is gone. If this is cut short, the cloud finishes it.

        Unless the caller knows that the request has `settled`, someone may be about to make it. The release
        then stays, and fires, until `sweep` or `destroy`.
        """
        slice_, unrecorded = record.slice, None
        try:
            self.withdraw(record)
        except CloudError as error:  # the billing need not wait for Scheduler
            unrecorded = error
        order = Order(slice_.zone, slice_.cloud_name, Why.NAMED, on_record=True)
        outcome = self.gates(slice_.api).delete(order, timeout)
        if outcome is Verdict.DELETE or settled or not record.may_yet_arrive:
            self.remove(slice_)
        elif unrecorded:
            raise unrecorded

    def clear(self, slice_: Slice) -> bool:
        """Deletes what is left of one that has expired or was released. False if it is live after all."""
        order = Order(
            slice_.zone,
            slice_.cloud_name,
            Why.UNCLAIMED,
            True,
            is_claimed=lambda: self.claim(slice_.cloud_name),
        )
        if self.gates(slice_.api).delete(order) is Verdict.SPARE:
            return False
        self.remove(slice_)
        return True

    def claim(self, cloud_name: str) -> bool:
        return any(each.slice.cloud_name == cloud_name for each in self.live())

    def _job_id(self, role: str, cloud_name: str) -> str:
        return f"tpustack-{role}{self.gates.stack_id}-{cloud_name}"


def _combine(by_role: dict[str, Record]) -> Record:
    """The deadline is the first at which a job will fire."""
    if _RELEASE in by_role or _MAIN not in by_role:
        return replace(next(iter(by_role.values())), released=True)
    main, firing = by_role[_MAIN], [each for each in by_role.values() if each.job.is_enabled]
    problem = main.job.last_error and f"Cloud Scheduler's last attempt failed: {main.job.last_error}"
    if not firing:
        problem = "its Cloud Scheduler job is paused, or an update to it has failed"
    deadline = min(each.slice.deadline or 0 for each in firing or [main])
    return replace(main, slice=replace(main.slice, deadline=deadline, deadline_problem=problem))


def _describe(values: dict[str, object]) -> str:
    values = {key: value for key, value in values.items() if value or key != "racing"}
    version = 2 if values.keys() & {"api", "reservation", "racing"} else 1
    return json.dumps({"version": version} | values | {"version": version}, separators=(",", ":"))
