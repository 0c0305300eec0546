"""The gradients outside a step's target: which of them belong to the step's window."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from collsafe._torch import survey

__protected__ = True


class GradientMark:
    """Tells later whether a gradient is the same tensor, and whether it has been written to."""

    __slots__ = ("_id", "_memory", "_version")

    def __init__(self, gradient: torch.Tensor) -> None:
        self._id = id(gradient)
        # A new gradient often gets the id of the one that it replaces, so the id is not enough.
        self._memory = weakref.ref(_memory_of(gradient))
        self._version = gradient._version

    def _is_of(self, gradient: torch.Tensor) -> bool:
        return self._id == id(gradient) and self._memory() is _memory_of(gradient)

    def is_unchanged(self, gradient: torch.Tensor) -> bool:
        """Whether this is the tensor that was marked, with no write since."""
        return self._version == gradient._version and self._is_of(gradient)

    def is_overwritten(self, gradient: torch.Tensor) -> bool:
        """Whether this is the tensor that was marked, and has been written to since."""
        return self._version != gradient._version and self._is_of(gradient)


def _memory_of(gradient: torch.Tensor) -> object:
    """The storage, since ``Module.to`` refuses a ``DTensor`` that has a weak reference.

    A sparse tensor has no storage, and stands for itself.
    """
    return gradient.untyped_storage() if gradient.layout is torch.strided else gradient


GradientMarks = dict[int, GradientMark]
"""By a weight's id: the mark of its gradient."""


def with_gradients(leaves: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A pair of leaf and gradient for each of the leaves that has a gradient."""
    pairs = []
    with torch._C.DisableTorchFunction():
        for leaf in filter(survey.is_leaf, leaves):
            gradient = leaf.grad
            if gradient is not None:
                pairs.append((leaf, gradient))
    return pairs


class GradientWatch:
    """Remembers which gradients some leaves had when a step began."""

    def __init__(self, leaves: Sequence[torch.Tensor], window: GradientMarks) -> None:
        """``window`` has the gradients that the loop's earlier steps made. ``pass_on`` fills it."""
        self._window = window
        self._at_entry: GradientMarks = {}
        if leaves:
            self.add(leaves)

    def add(self, leaves: Sequence[torch.Tensor]) -> None:
        for leaf, gradient in with_gradients(leaves):
            self._at_entry[id(leaf)] = GradientMark(gradient)

    def of_the_window(self, leaves: Sequence[torch.Tensor]) -> GradientMarks:
        """The gradients that this step has added to, or that are as an earlier step left them."""
        marks = {}
        for leaf, gradient in with_gradients(leaves):
            at_entry = self._at_entry.get(id(leaf))
            earlier = self._window.get(id(leaf))
            is_added_to = at_entry is None or not at_entry.is_unchanged(gradient)
            if is_added_to or (earlier is not None and earlier.is_unchanged(gradient)):
                marks[id(leaf)] = GradientMark(gradient)
        return marks

    def pass_on(self, leaves: Sequence[torch.Tensor]) -> None:
        """Tell the loop's next step which gradients belong to its window."""
        marks = self.of_the_window(leaves) if leaves else {}
        self._window.clear()
        self._window.update(marks)


def nodes_behind(outputs: Any) -> Iterator[Any]:
    """Each node of the autograd graph that leads to the outputs."""
    pending: list[Any] = [getattr(output, "grad_fn", None) for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        pending += [next_node for next_node, _ in node.next_functions]


def leaves_behind(outputs: Any) -> list[torch.Tensor]:
    """The tensors that a backward pass from the outputs gives a gradient."""
    nodes = nodes_behind(outputs)
    return [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
