"""Arguments and environment variables, checked in one place."""

from __future__ import annotations

import logging
import numbers
import os
from datetime import timedelta

log = logging.getLogger("collsafe")

DEFAULT_TIMEOUT = 1800.0
DEFAULT_GRACE = 10.0
DEFAULT_WARN_AFTER = 60.0


def seconds(value: object, source: str = "timeout") -> float:
    """``value`` as a positive number of seconds. ``source`` names it in the error."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{source} must be seconds or a timedelta, not {value!r}. For example: {source}=600")
    if not float(value) > 0:
        raise ValueError(f"{source} must be more than 0 seconds, not {value!r}. For no limit, use infinity (inf).")
    return float(value)


def _seconds_from_environment(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    try:
        value = float(text)
    except ValueError:
        raise ValueError(
            f"The environment variable {name} must be a number of seconds, not {text!r}. "
            f"For example: {name}={default:g}"
        ) from None
    return seconds(value, f"The environment variable {name}")


def default_timeout() -> float:
    return _seconds_from_environment("COLLSAFE_TIMEOUT", DEFAULT_TIMEOUT)


def grace() -> float:
    """How long a process that has to end may take over it."""
    return _seconds_from_environment("COLLSAFE_GRACE", DEFAULT_GRACE)


def warn_after() -> float:
    """How long ranks wait before the first log line that says for whom."""
    return _seconds_from_environment("COLLSAFE_WARN_AFTER", DEFAULT_WARN_AFTER)


def strict_by_default() -> bool:
    text = os.environ.get("COLLSAFE_STRICT", "").strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"The environment variable COLLSAFE_STRICT must be 1 or 0, not {text!r}.")


def launched_as() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if torchrun, mpiexec or the like says so."""
    for names in (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")):
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank.isdigit():
            return int(rank), int(size) if size.isdigit() else 1
    return None
