"""Accelerate's ``Accelerator`` and ``PartialState``."""

from __future__ import annotations

import sys
from typing import Any

from .._backends.base import Team, TrainingState
from . import groups
from .modules import ModuleState


def resolve(target: Any) -> tuple[Team, TrainingState] | None:
    accelerate = sys.modules.get("accelerate")
    if accelerate is None:
        return None
    if isinstance(target, accelerate.Accelerator):
        return groups.team_of(None), ModuleState(target._models, target._optimizers)
    if isinstance(target, accelerate.PartialState | accelerate.state.AcceleratorState):
        return groups.team_of(None), TrainingState()
    return None
