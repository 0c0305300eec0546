"""``torch.distributed.pipelining``. A schedule and its stages keep their progress in plain attributes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar

from ..._protocol.messages import Fact
from ..framework import Framework

_MODULE = "torch.distributed.pipelining.schedules"


class Pipelining(Framework):
    kind = f"{_MODULE}:_PipelineSchedule"
    entries: ClassVar = {f"{_MODULE}:PipelineScheduleSingle": ["step"], f"{_MODULE}:PipelineScheduleMulti": ["step"]}

    def save(self) -> None:
        """That includes whether the stages have told each other their shapes, which a failure can cut short."""
        stages = getattr(self.wrapper, "_stages", None) or [self.wrapper._stage]
        for stage in stages:
            stage.clear_runtime_states()  # As the step is about to. The copy would keep the last step's outputs alive.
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
