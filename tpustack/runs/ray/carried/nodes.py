"""The slices that are in Ray now. Ray takes half a minute to notice that a host has gone, so this asks."""

from __future__ import annotations

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

Json = dict[str, Any]

_TRIES = 3


def find_hosts(slice_: Json, type_: str) -> list[Json] | None:
    """Its Ray nodes in the order of the workers, if all are there."""
    wanted = [(part, str(worker)) for part in slice_["parts"] for worker in range(slice_["hostsPerPart"])]
    listed = [
        node
        for node in ray.nodes()
        if node["Alive"] and _place(node) in wanted and node["Labels"].get("ray.io/tpu-pod-type") == type_
    ]
    if len(listed) < len(wanted):
        return None
    there = {_place(node): node for node, answers in zip(listed, _probe(listed), strict=True) if answers}
    return [there[place] for place in wanted] if len(there) == len(wanted) else None


def has_another_type(slice_: Json, type_: str) -> bool:
    """Someone has changed it in the stack since the job's client last looked."""
    others = [
        node
        for node in ray.nodes()
        if node["Alive"] and _place(node)[0] in slice_["parts"]
        if node["Labels"].get("ray.io/tpu-pod-type") != type_
    ]
    return any(_probe(others))


def is_any_lost(nodes: list[Json]) -> bool:
    for _ in range(_TRIES):
        if all(_probe(nodes)):
            return False
        time.sleep(0.3)
    return True


def _place(node: Json) -> tuple[str | None, str | None]:
    return node["Labels"].get("ray.io/tpu-slice-name"), node["Labels"].get("ray.io/tpu-worker-id")


def _probe(nodes: list[Json]) -> list[bool]:
    def answers(node: Json) -> bool:
        try:
            socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), 5).close()
        except OSError:
            return False
        return True

    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(answers, nodes))
