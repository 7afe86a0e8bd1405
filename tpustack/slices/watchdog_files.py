"""The objects in the watchdog's bucket, which no host may touch."""

from typing import Any

VERSION = 1
REQUESTS = "requests/"  # and a slice's cloud name. `pulumi up` writes these.
STATE = "state.json"  # the watchdog's own: its lease, a note on each slice, and what it has done

EVERY_SECONDS = 120
TIMEOUT_SECONDS = 240  # Cloud Run ends an execution after this
LEASE_SECONDS = TIMEOUT_SECONDS + 60  # so that even the last call of such a one has taken effect

# What a note says of a slice that is not there.
RECOVERING, RESTING, GIVEN_UP = "recovering", "resting", "given up"


def first_state() -> dict[str, Any]:
    return {"version": VERSION, "lease": 0, "notes": {}, "events": []}
