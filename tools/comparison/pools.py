"""Tell a pool's `workers` from a setting of the student's own that has the same name."""

from typing import Any

THREADS_ONLY = {"multipoint", "minimal/extras/multipoint", "minimal/ars"}  # they have no --pool


def has_pool(settings: dict[str, Any]) -> bool:
    can_choose = settings.get("pool") in ("thread", "process", "ray")
    return can_choose or settings["script"] in THREADS_ONLY


def workers_race(settings: dict[str, Any]) -> bool:
    """Whether the workers do not wait for each other, so that their number changes the result."""
    return settings["script"] == "async_reinforce" or settings.get("join_share", 1) != 1
