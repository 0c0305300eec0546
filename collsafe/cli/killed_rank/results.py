"""What the ranks tell those who have started them, by way of the job's store."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

_PREFIX = "killed-rank"
_STORE_TIMEOUT = timedelta(seconds=60)


class Result(NamedTuple):
    """How the job has gone on one rank. A digest is that of the weights and of the optimizer."""

    size: int
    pid: int
    digest: str
    undisturbed_digest: str
    longest_pause: float
    """The most seconds from the end of one step to the end of the next."""


class Board:
    """One connection to the store. Of several values for one thing, the first stays."""

    def __init__(self, host: str, port: int) -> None:
        store = dist.TCPStore(host, port, is_master=False, timeout=_STORE_TIMEOUT)
        self._store = dist.PrefixStore(_PREFIX, store)

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def post_result(self, rank: int, result: Result) -> None:
        self._store.compare_set(f"result/{rank}", "", json.dumps(result))

    def result(self, rank: int) -> Result | None:
        text = self._read(f"result/{rank}")
        return None if text is None else Result(*json.loads(text))

    def post_killed_pid(self, pid: int) -> None:
        self._store.compare_set("killed", "", str(pid))

    def killed_pid(self) -> int | None:
        text = self._read("killed")
        return None if text is None else int(text)

    def post_obstacle(self, reason: str) -> None:
        """The job cannot be tried here, through no fault of collsafe's."""
        self._store.compare_set("obstacle", "", reason)

    def obstacle(self) -> str | None:
        return self._read("obstacle")

    def post_failure(self, reason: str) -> None:
        self._store.compare_set("failure", "", reason)

    def failure(self) -> str | None:
        return self._read("failure")
