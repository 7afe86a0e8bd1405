"""As much of Compute Engine as a Ray head needs. Operations finish at once."""

from dataclasses import dataclass

from tpustack.backends.compute_api import as_items
from tpustack.localcloud.project import ApiError, Json, Machine, Machines, guest_items
from tpustack.paths import short_hash

_DONE = {"kind": "compute#operation", "status": "DONE"}


@dataclass
class _Instance:
    machine: Machine
    public: bool

    @property
    def fingerprint(self) -> str:
        return short_hash(self.machine.metadata)


class ComputeService:
    def __init__(self, machines: Machines) -> None:
        self._machines = machines
        self._instances: dict[str, _Instance] = {}

    def insert(self, zone: str, body: Json) -> Json:
        path, interface = f"{zone}/instances/{body['name']}", body["networkInterfaces"][0]
        if path in self._instances:
            raise ApiError("ALREADY_EXISTS", f"The resource '{path}' already exists")
        public = bool(interface.get("accessConfigs"))
        if public and self._machines.settings.forbid_public_ips:
            raise ApiError("CONDITION_NOT_MET", "Constraint constraints/compute.vmExternalIpAccess violated")
        machine = self._machines.add(body["name"], chips=0, attributes={}, address=interface.get("networkIP"))
        self._instances[path] = _Instance(machine, public)
        self._store_metadata(machine, body["metadata"])
        machine.boot()
        return _DONE

    def get(self, path: str) -> Json:
        instance = self._find(path)
        address = instance.machine.address
        return {
            "name": instance.machine.name,
            "status": "RUNNING",
            "networkInterfaces": [
                {"networkIP": address, **({"accessConfigs": [{"natIP": address}]} if instance.public else {})}
            ],
            "metadata": {"fingerprint": instance.fingerprint, **as_items(instance.machine.metadata)},
        }

    def delete(self, path: str) -> Json:
        self._machines.remove([self.machine(path)])
        del self._instances[path]
        return _DONE

    def set_metadata(self, path: str, body: Json) -> Json:
        if body.get("fingerprint") != self._find(path).fingerprint:
            raise ApiError(
                "CONDITION_NOT_MET", "Supplied fingerprint does not match current metadata fingerprint"
            )
        self._store_metadata(self.machine(path), body)
        return _DONE

    def guest_attributes(self, path: str, query_path: str = "") -> Json:
        machine = self.machine(path)
        if status := self._machines.settings.guest_attribute_error:
            raise ApiError(status, "The guest attributes cannot be read")
        items = guest_items(machine, query_path)
        if machine.metadata.get("enable-guest-attributes", "").upper() != "TRUE" or not items:
            raise ApiError(
                "NOT_FOUND", f"The resource '{query_path}' of type 'Guest Attribute' was not found"
            )
        return {"queryValue": {"items": items}}

    def machine(self, path: str) -> Machine:
        return self._find(path).machine

    def _store_metadata(self, machine: Machine, metadata: Json) -> None:
        machine.metadata = {item["key"]: item["value"] for item in metadata.get("items", [])}
        self._machines.refresh_logins()

    def _find(self, path: str) -> _Instance:
        if path not in self._instances:
            raise ApiError("NOT_FOUND", f"The resource '{path}' was not found")
        return self._instances[path]
