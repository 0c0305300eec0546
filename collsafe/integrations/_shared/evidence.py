"""Where a non-finite value came from, as far as the evidence shows.

The evidence is gathered in every step, and looked at only when something has gone wrong. So
gathering must be cheap, and must never make the host wait for the device.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from collsafe import finite
from collsafe._batches import walk
from collsafe._frameworks import registry
from collsafe._kept import notes

IGNORE_INDEX = -100
"""The label of a token that the loss leaves out, by torch's default."""
NO_LABELS = (
    f"the batch has no supervised token: all labels are {IGNORE_INDEX}. "
    "Check that truncation or the chat template does not mask the whole answer"
)
_FLOAT16_UPDATE = (
    "An update in float16 overflows easily, and Adam's eps of 1e-8 rounds to 0 there: "
    "load the model in float32 or bfloat16"
)
_FLOAT16_OVERFLOW = (
    "float16 overflow. The inputs and weights are finite, and float16 ends at 65504: try bfloat16"
)


class NonFiniteTensor(NamedTuple):
    """A tensor in which ``Extremes`` has found a NaN or an infinity."""

    label: str
    """Its name and its type, as in "the gradient of head.weight (float32)"."""
    has_nan: bool

    def __str__(self) -> str:
        return f"{self.label} has {'NaN' if self.has_nan else 'Inf'}"


class _NotedTensor(NamedTuple):
    name: str
    dtype: torch.dtype
    may_be_mask: bool


class Extremes:
    """The least and greatest value of each noted tensor, which show any NaN or infinity.

    The values stay on the device until they are needed.
    """

    def __init__(self) -> None:
        self._noted: list[_NotedTensor] = []
        self.bounds: list[torch.Tensor] = []
        """Two for each tensor: its least value, and then its greatest."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note(self, name: str, tensor: torch.Tensor, may_be_mask: bool = False) -> None:
        """Note the tensor's extremes. If it may be a mask, minus infinity is no fault."""
        values = finite.floats_of(tensor)
        if values is None:
            return
        if values.is_complex():
            values = torch.view_as_real(values.resolve_conj())
        self._noted.append(_NotedTensor(name, tensor.dtype, may_be_mask))
        self.bounds += values.aminmax()

    def take(self) -> Extremes:
        """Return what has been noted so far, and start again with nothing."""
        taken = Extremes()
        taken._noted = self._noted
        taken.bounds = self.bounds
        self._noted = []
        self.bounds = []
        return taken

    def first_flaw(self, read_bounds: Sequence[float] | None = None) -> NonFiniteTensor | None:
        """The first noted tensor that is not finite, or None.

        This reads the device, unless the caller has read ``bounds`` and gives the numbers.
        """
        if read_bounds is None:
            read_bounds = finite.read(self.bounds)
        least_values = read_bounds[::2]
        greatest_values = read_bounds[1::2]
        for noted, least, greatest in zip(self._noted, least_values, greatest_values, strict=True):
            has_nan = math.isnan(greatest)
            has_inf = greatest == math.inf or (least == -math.inf and not noted.may_be_mask)
            if has_nan or has_inf:
                dtype = str(noted.dtype).removeprefix("torch.")
                return NonFiniteTensor(f"{noted.name} ({dtype})", has_nan)
        return None


@contextlib.contextmanager
def watching_gradients(model: nn.Module, extremes: Extremes) -> Iterator[None]:
    """Note this rank's own gradients. Once they are averaged, one rank's NaN is on all ranks."""

    def note(name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            extremes.note(name, gradient)

    parameters = [*model.named_parameters(), *registry.gathered_in(model.modules())]
    with contextlib.ExitStack() as stack:
        for name, parameter in parameters:
            if parameter.requires_grad:
                handle = parameter.register_hook(functools.partial(note, f"the gradient of {name}"))
                stack.callback(handle.remove)
        yield


@contextlib.contextmanager
def watching_outputs(model: nn.Module, extremes: Extremes) -> Iterator[None]:
    """Note the output of each module, in the order in which they finish."""

    def note(name: str, module: nn.Module, args: object, output: object) -> None:
        tensors = walk.leaves([("", walk.tensors_only(output))])
        for index, (_, tensor) in enumerate(tensors):
            # Attention layers return their masks after their result.
            extremes.note(name, tensor, may_be_mask=index > 0)

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue  # It takes no hooks.
            name = f"{path or 'the model'} [{type(module).__name__}]"
            handle = module.register_forward_hook(functools.partial(note, name))
            stack.callback(handle.remove)
        yield


class Inputs:
    """The tensors of one micro-batch, kept to explain a non-finite value that comes of them."""

    def __init__(self, inputs: object = None) -> None:
        self._tensors = walk.tensors_only(inputs)

    def blame_for(self, error: BaseException) -> None:
        """Mark the error as being about this micro-batch, so that ``keep`` saves no other."""
        notes.blame(error, self._tensors)

    def is_supervised(self) -> torch.Tensor:
        """Whether any label counts towards the loss. True also where there are no labels."""
        answers = [counts.any() for counts in self._labels_that_count()]
        if not answers:
            return torch.tensor(True)
        return functools.reduce(torch.logical_or, answers)

    def count_supervised(self) -> torch.Tensor | None:
        """How many of the first labels count towards the loss. None if there are no labels."""
        counts = next(self._labels_that_count(), None)
        return None if counts is None else counts.sum()

    def _labels_that_count(self) -> Iterator[torch.Tensor]:
        for name, tensor in walk.leaves([("", self._tensors)]):
            if name.endswith("labels']") and not tensor.is_floating_point():
                yield tensor.long() != IGNORE_INDEX

    def count_rows(self) -> int:
        """The length of the first tensor that has one, or else 0."""
        tensors = (tensor for _, tensor in walk.leaves([("", self._tensors)]))
        return next((tensor.size(0) for tensor in tensors if tensor.ndim), 0)

    def likely_causes(self, model: nn.Module, in_float16: bool) -> list[str]:
        """What may have made a value non-finite, in words. It reads the device."""
        causes = []
        if not self.is_supervised():
            causes.append(NO_LABELS)

        bad_inputs = finite.flaws([("inputs", self._tensors)])
        if bad_inputs:
            causes.append(f"the inputs are non-finite: {bad_inputs[0]}")

        # A frozen weight with only infinities is most likely a mask.
        bad_weights = finite.flaws(named_weights(model, trained=True))
        bad_weights += [
            flaw for flaw in finite.flaws(named_weights(model, trained=False)) if flaw.nans
        ]
        if bad_weights:
            cause = f"the weights were already non-finite: {bad_weights[0]}"
            if bad_weights[0].dtype == "float16":
                cause += f". {_FLOAT16_UPDATE}"
            causes.append(cause)

        if not causes:
            has_float16 = any(weight.dtype is torch.float16 for weight in model.parameters())
            if in_float16 or has_float16:
                causes.append(_FLOAT16_OVERFLOW)
        return causes


def named_weights(model: nn.Module, trained: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """The model's trained weights, or its frozen ones if ``trained`` is false."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad == trained:
            # Under ZeRO 3 a parameter is empty between its uses, and its shard is the weight.
            yield name, getattr(parameter, "ds_tensor", parameter)
