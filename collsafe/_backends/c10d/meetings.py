"""Work out from the arguments of ``init_process_group`` where its ranks meet, as torch does."""

from __future__ import annotations

import contextlib
import math
import urllib.parse
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from collsafe import _settings
from collsafe._runtime import launchers
from collsafe._runtime.launchers import Place
from collsafe._store import start_watch

__protected__ = True

_FROM_ENVIRONMENT = "env://"
_BACKENDS_WITHOUT_MEETING = ("fake", "mpi")


def watched(arguments: Mapping[str, Any], timeout: float) -> AbstractContextManager[None]:
    """Return the context for a call with these arguments, by name. ``timeout`` is collsafe's."""
    try:
        details = _describe(arguments, timeout)
    except (AttributeError, TypeError, ValueError):
        details = None  # Let torch raise its own, better error for a bad argument.
    return contextlib.nullcontext() if details is None else start_watch.meeting(details)


def _describe(arguments: Mapping[str, Any], timeout: float) -> start_watch.Meeting | None:
    url = urllib.parse.urlparse(arguments.get("init_method") or _FROM_ENVIRONMENT)
    query = dict(urllib.parse.parse_qsl(url.query))

    def number(name: str, default: int) -> int:
        given = int(arguments.get(name, -1))
        return given if given >= 0 else int(query.get(name, default))

    launched = launchers.launched_as() or launchers.ALONE
    place = Place(number("rank", launched.rank), number("world_size", launched.size))
    if place.size <= 1 or arguments.get("backend") in _BACKENDS_WITHOUT_MEETING:
        return None

    address = None
    if url.scheme == "tcp" and url.hostname and url.port:
        address = (url.hostname, url.port)
    elif url.scheme == "env" and arguments.get("store") is None:
        address = start_watch.address_from_environment()

    if isinstance(timeout, _settings.DefaultTimeout):
        # torch's own timeout bounds the wait. It begins anew for each stage of the meeting, so any
        # limit on the whole might end a job that torch would have let start.
        timeout = math.inf
    return start_watch.Meeting(place, address, timeout)
