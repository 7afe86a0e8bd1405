"""The few Compute Engine calls that reach the Ray head."""

from functools import partial

from tpustack import clock
from tpustack.backends import login
from tpustack.backends.google import Json, Refused, RestApi
from tpustack.errors import CloudError, NotReady
from tpustack.model import Cloud, Head, Route


class ComputeApi(RestApi):
    def __init__(self, cloud: Cloud) -> None:
        super().__init__(cloud, "compute")

    def instance(self, zone: str, name: str) -> Json | None:
        return self.find(f"read {name}", "GET", self.path(zone, name))

    def route(self, head: Head, public_key: str) -> Route | None:
        """Having let the key in. None if the VM is gone."""
        zone, name = head.zone, head.cloud_name
        if not (instance := self.instance(zone, name)):
            return None
        if instance["status"] != "RUNNING":
            raise NotReady(head.name, instance["status"].lower())
        path = f"{self.path(zone, name)}/getGuestAttributes"
        published = login.published(
            path, lambda: self.call("read the host keys", "GET", path, params={"queryPath": "hostkeys/"})
        )
        if not (host_key := _by_key(published.get("queryValue", {})).get("ssh-ed25519")):
            raise NotReady(head.name, "publishing its host keys")
        metadata = self.project_metadata() | _by_key(instance["metadata"])
        user = login.admit(self.cloud, metadata, public_key, partial(self.edit_metadata, zone, name))
        interface = instance["networkInterfaces"][0]
        public = next((access.get("natIP") for access in interface.get("accessConfigs", [])), None)
        return login.route(self.cloud, zone, user, 0, name, host_key, interface["networkIP"], public)

    def edit_metadata(self, zone: str, name: str, change: login.Change) -> None:
        """Writes, reads back and retries: the fingerprint refuses a write that raced with another."""
        for _ in clock.attempts(120):
            if not (instance := self.instance(zone, name)):
                return
            if (wanted := change(old := _by_key(instance["metadata"]))) == old:
                return
            body = {"fingerprint": instance["metadata"]["fingerprint"], **as_items(wanted)}
            try:
                self.call(f"update {name}", "POST", f"{self.path(zone, name)}/setMetadata", json=body)
            except Refused as refusal:
                if refusal.http_status != 412:
                    raise
        raise CloudError(f"The edit to {name} did not take effect. Run this again.")

    def project_metadata(self) -> dict[str, str]:
        project = self.call(
            f"read project {self.cloud.project}", "GET", f"/compute/v1/projects/{self.cloud.project}"
        )
        return _by_key(project.get("commonInstanceMetadata", {}))

    def path(self, zone: str, name: str = "") -> str:
        return f"/compute/v1/projects/{self.cloud.project}/zones/{zone}/instances/{name}".rstrip("/")


def as_items(values: dict[str, str]) -> Json:
    return {"items": [{"key": key, "value": value} for key, value in values.items()]}


def _by_key(container: Json) -> dict[str, str]:
    return {item["key"]: item.get("value", "") for item in container.get("items", [])}
