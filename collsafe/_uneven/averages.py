"""Find out, before an update, whether the ranks have averaged the gradients that were scaled.

The scale makes up for the idle ranks' zeros in an average. It is wrong for gradients that each rank
keeps to itself, as in local SGD, and for gradients that are only summed.

A sum is told from an average by a *sample* of the gradients' elements. Each rank takes one as its
backward pass ends, and the idle ranks take another before the update. Clipping can make a sum look
as small as an average, but then it also removes the scale.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from collsafe._protocol.sums import Key, Sum
from collsafe._torch import survey

__protected__ = True
__may_wait_for_device__ = True

_WEIGHTS_IN_SAMPLE = 8
_ELEMENTS_OF_WEIGHT = 4
_TOLERANCE = 0.05
"""Room for gradients that are sent in 16 bits."""

_OWN = "own gradient"
_COMBINED = "combined gradient"


class Samples:
    """One rank's samples of the gradients that the program is taken to average by hand."""

    def __init__(self) -> None:
        self._own: dict[int, torch.Tensor] = {}
        """By the id of the weight."""

    def take(self, weights: Iterable[torch.Tensor]) -> None:
        """Call it as a backward pass ends."""
        for weight in weights:
            sample = _sample_of(weight)
            if sample is not None:
                self._own[id(weight)] = sample

    def to_add_up(
        self, weights: Sequence[torch.Tensor], is_idle: bool, loss_scale: float
    ) -> dict[Key, float]:
        """What ``show_a_sum`` needs of this rank. ``weights`` are those of the optimizer."""
        sampled = [index for index, weight in enumerate(weights) if id(weight) in self._own]
        values: dict[Key, float] = {}
        for index in sampled[:: math.ceil(len(sampled) / _WEIGHTS_IN_SAMPLE) or 1]:
            samples = {_OWN: self._own[id(weights[index])] / loss_scale}
            combined = _sample_of(weights[index]) if is_idle else None
            if combined is not None:
                samples[_COMBINED] = combined
            for kind, sample in samples.items():
                for place, value in enumerate(sample.tolist()):
                    if math.isfinite(value):
                        values[f"{kind} {index}.{place}"] = value
        return values


def _sample_of(weight: torch.Tensor) -> torch.Tensor | None:
    gradient = weight.grad
    if gradient is None or not survey.is_plain(gradient) or not gradient.is_floating_point():
        return None
    stride = math.ceil(gradient.numel() / _ELEMENTS_OF_WEIGHT) or 1
    return gradient.detach().flatten()[::stride].to(torch.float32, copy=True)


def show_a_sum(sums: Mapping[Key, Sum], rank_count: int) -> bool:
    """Whether the combined gradient is a larger multiple of the ranks' sum than their average."""
    totals = []
    combined = []
    for key, found in sums.items():
        own = sums.get(str(key).replace(_COMBINED, _OWN))
        if str(key).startswith(_COMBINED) and own is not None:
            totals.append(own.total)
            combined.append(found.total / found.ranks)
    if not any(totals):
        return False
    factor = math.hypot(*combined) / math.hypot(*totals)
    distance = math.dist(combined, [factor * total for total in totals])
    is_multiple = distance <= _TOLERANCE * math.hypot(*combined)
    return is_multiple and factor * rank_count > 1 + _TOLERANCE


def is_divided_by(outputs: Sequence[Any], rank_count: int) -> bool:
    """Whether the loss has been divided by the number of ranks, which makes a sum an average."""
    node = getattr(outputs[0], "grad_fn", None) if outputs else None
    # Go back through all constant factors, such as a scaler's and that of a window.
    while node is not None and node.name().startswith(("MulBackward", "DivBackward")):
        (inner, _), *others = node.next_functions
        if inner is None or any(other is not None for other, _ in others):
            break
        constant = torch.as_tensor(getattr(node, "_saved_other", 1))
        expected = rank_count if node.name().startswith("Div") else 1 / rank_count
        if constant.numel() == 1 and math.isclose(constant.item(), expected, rel_tol=1e-6):
            return True
        node = inner
    return False


def removed_loss_scale(scalers: Iterable[Any], optimizer: object) -> float:
    """What a ``GradScaler`` has divided this optimizer's gradients by since the backward pass."""
    for scaler in scalers:
        state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer))
        if state is not None and state["stage"].name == "UNSCALED":
            return float(scaler.get_scale()) or 1.0
    return 1.0


def keeps_gradients_local(ddp: Any, has_traded: bool) -> bool:
    """Whether a DDP model's latest gradients were not averaged over all of its ranks."""
    for _, state in getattr(ddp, "_comm_hooks", ()):
        # This is the state of torch's hook for post-local SGD, whose count ends at that start.
        if getattr(state, "iter", 0) >= getattr(state, "start_localSGD_iter", math.inf):
            return True
    # A forward pass under ``no_sync`` clears that flag.
    return not (ddp.require_forward_param_sync or has_traded)
