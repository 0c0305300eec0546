"""Learning rates and their schedulers. Ranks that had stepped one would go on to take other updates than the rest."""

from __future__ import annotations

import weakref
from collections.abc import Container
from typing import Any

import torch

from . import inventory


class SavedSchedules:
    def __init__(self) -> None:
        self._groups = [(weakref.ref(each), list(map(_settings, each.param_groups))) for each in inventory.optimizers]
        self._schedulers = [(weakref.ref(each), _without_optimizer(each)) for each in inventory.schedulers]

    def restore(self, left_alone: Container[int]) -> None:
        for reference, saved in self._groups:
            if (optimizer := reference()) is not None and id(optimizer) not in left_alone:
                for group, settings in zip(optimizer.param_groups, saved, strict=False):
                    if isinstance(rate := group.get("lr"), torch.Tensor):
                        settings = settings | {"lr": rate.fill_(settings["lr"])}  # A compiled step reads it there.
                    group.update(settings)
        for reference, attributes in self._schedulers:
            if (scheduler := reference()) is not None and id(vars(scheduler).get("optimizer")) not in left_alone:
                vars(scheduler).update(attributes)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in group.items() if key != "params"}
    if isinstance(settings.get("lr"), torch.Tensor):
        settings["lr"] = settings["lr"].clone()
    return settings


def _without_optimizer(scheduler: object) -> dict[str, Any]:
    return {key: value for key, value in vars(scheduler).items() if key != "optimizer"}
