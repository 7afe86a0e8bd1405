"""As much of Cloud Scheduler as expiry jobs need. A job runs in UTC, and can only delete a slice."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from tpustack.localcloud.group_service import GroupService
from tpustack.localcloud.project import ApiError, Json, Now, Settings, without_defaults
from tpustack.localcloud.tpu_service import TpuService


@dataclass
class _Job:
    body: Json
    due: float


class SchedulerService:
    def __init__(self, tpu: TpuService, groups: GroupService, settings: Settings, now: Now) -> None:
        self._tpu, self._groups, self._settings, self._now = tpu, groups, settings, now
        self._jobs: dict[str, _Job] = {}

    def create(self, parent: str, body: Json) -> Json:
        if not re.fullmatch(rf"{re.escape(parent)}/[\w-]{{1,500}}", body["name"], re.ASCII):
            raise ApiError("INVALID_ARGUMENT", "Job name must be formatted: projects/P/locations/L/jobs/ID")
        if body["name"] in self._jobs:
            raise ApiError("ALREADY_EXISTS", f"Job {body['name']} already exists.")
        return self._store({**body, "status": {"code": -1}})

    def patch(self, name: str, body: Json, mask: list[str]) -> Json:
        job = self._find(name)
        if self._settings.scheduler_updates_fail:
            job.body = {**job.body, "state": "UPDATE_FAILED"}
            raise ApiError("INTERNAL", "Internal error encountered.")
        return self._store({**job.body, **{field: body.get(field, "") for field in mask}})

    def delete(self, name: str) -> None:
        self._find(name)
        del self._jobs[name]

    def page(self, parent: str, token: str) -> Json:
        found = [
            job.body for name, job in sorted(self._jobs.items()) if name.startswith(parent) and name > token
        ]
        page = found[: self._settings.page_size]
        return without_defaults({"jobs": page, "nextPageToken": len(found) > len(page) and page[-1]["name"]})

    def tick(self) -> None:
        for job in self._jobs.values():
            if job.due <= self._now() and job.body["state"] == "ENABLED":
                job.due = self._next_run(job.body)
                try:
                    self._attempt(job.body["httpTarget"])
                    job.body = {**job.body, "status": {}}
                except ApiError as error:
                    job.body = {**job.body, "status": {"code": error.code}}

    def _attempt(self, target: Json) -> None:
        account = target.get("oauthToken", {}).get("serviceAccountEmail")
        if not account or account in self._settings.denied_accounts:
            raise ApiError("PERMISSION_DENIED", "Permission 'tpu.nodes.delete' denied")
        call = re.fullmatch(r"https://tpu\.googleapis\.com/v2\w*/([^?]+)(\?force=true)?", target["uri"])
        if call and target["httpMethod"] == "DELETE":
            self._tpu.delete(call[1], force=bool(call[2]))
        group = re.fullmatch(
            r"https://compute\.googleapis\.com/compute/v1/(.+/instanceGroupManagers/.+)", target["uri"]
        )
        if group and target["httpMethod"] == "DELETE":
            self._groups.delete(group[1])

    def _store(self, body: Json) -> Json:
        if len(body.get("description", "")) > 500 or body.get("retryConfig", {}).get("retryCount", 0) > 5:
            raise ApiError("INVALID_ARGUMENT", "The description is too long, or retry_count is above 5")
        body = {**body, "state": "ENABLED"}
        self._jobs[body["name"]] = _Job(body, self._next_run(body))
        return body

    def _next_run(self, body: Json) -> float:
        now = datetime.fromtimestamp(self._now(), UTC)
        try:
            return float(next(CronSim(body["schedule"], now)).timestamp())
        except CronSimError as error:
            raise ApiError("INVALID_ARGUMENT", f"Schedule or time zone is invalid: {error}") from None

    def _find(self, name: str) -> _Job:
        if name not in self._jobs:
            raise ApiError("NOT_FOUND", "Job not found.")
        return self._jobs[name]
