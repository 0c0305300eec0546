"""``torch.distributed.pipelining``. A schedule and its stages keep their progress in plain attributes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

from ..._protocol.messages import Fact
from ..framework import Framework

_KIND = "torch.distributed.pipelining.schedules:_PipelineSchedule"


class Pipelining(Framework):
    # Each ``step`` calls this just after it has let go of the last one's outputs, which a copy would keep alive.
    kind, entries = _KIND, {_KIND: ["_split_inputs"]}

    def save(self) -> None:
        """That includes whether the stages have told each other their shapes, which a failure can cut short."""
        stages = getattr(self.wrapper, "_stages", None) or [self.wrapper._stage]
        self._saved = [(each, _attributes(each)) for each in (self.wrapper, *stages)]

    def discard(self, facts: Collection[Fact]) -> None:
        for owner, attributes in self._saved:
            vars(owner).update(attributes)


def _attributes(owner: object) -> dict[str, Any]:
    own = {name: value for name, value in vars(owner).items() if name != "_has_backward"}  # ``eval`` puts that back.
    return {
        name: copy.copy(value) if isinstance(value, dict | list | set) or dataclasses.is_dataclass(value) else value
        for name, value in own.items()
    }
