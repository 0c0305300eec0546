"""A non-finite value that has been found, and the words and the error that describe it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from collsafe import finite
from collsafe._frameworks.deepspeed import is_pipeline
from collsafe._protocol.causes import KNOCK_ON
from collsafe.errors import NonFiniteError
from collsafe.integrations._shared.evidence import Extremes, Inputs


class Place(enum.Enum):
    """Where a non-finite value was found."""

    LOSS = enum.auto()
    OWN_GRADIENTS = enum.auto()
    FINAL_GRADIENTS = enum.auto()
    """In the averaged gradients, where the value may have come from any rank."""


@dataclass
class MicroBatch:
    """What may explain a non-finite value in one micro-batch."""

    inputs: Inputs = field(default_factory=Inputs)
    outputs: Extremes = field(default_factory=Extremes)
    in_float16: bool = False
    bad_loss: str | None = None
    """The description of its loss, if that is not finite."""


class Finding(NamedTuple):
    """A non-finite value."""

    place: Place
    micro_batch: MicroBatch
    description: str


class Explainer(NamedTuple):
    """Puts the findings in one model into words. It reads the device, and so is costly."""

    model: nn.Module
    engine: Any
    """The DeepSpeed engine that runs the model, or None."""
    locates: bool
    """Whether the outputs of the modules have been noted."""

    def error_for(self, finding: Finding, *remarks: str) -> NonFiniteError:
        text = self.explain(finding, *remarks)
        # A stage of a pipeline gets its gradients from the later stages.
        is_passed_on = is_pipeline(self.engine) and finding.micro_batch.bad_loss is None
        if finding.place is Place.FINAL_GRADIENTS or is_passed_on:
            # If another rank has found it nearer to its source, that is the rank to name.
            return finite.error_for(f"{text}.", KNOCK_ON)
        error = finite.error_for(f"{text}.")
        finding.micro_batch.inputs.blame_for(error)
        return error

    def explain(self, finding: Finding, *remarks: str) -> str:
        place, micro_batch, description = finding
        if place is Place.OWN_GRADIENTS and micro_batch.bad_loss is not None:
            place = Place.LOSS  # That is nearer to the cause.
            description = micro_batch.bad_loss
        return ". ".join([description, *self._explanations(place, micro_batch), *remarks])

    def _explanations(self, place: Place, micro_batch: MicroBatch) -> list[str]:
        sentences = []
        if self.locates:
            first = micro_batch.outputs.first_flaw()
            if first is not None:
                sentences.append(f"The first non-finite output is that of {first.label}")
        for cause in micro_batch.inputs.likely_causes(self.model, micro_batch.in_float16):
            sentences.append(f"Likely cause: {cause}")
        if not sentences and place is Place.LOSS and not self.locates:
            sentences.append(
                "The inputs and weights are finite. guard(..., locate=True) names the module"
            )
        return sentences
