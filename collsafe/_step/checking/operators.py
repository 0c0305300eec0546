"""The mode through which a check sees each operator that the step runs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from collsafe._step.checking import draws
from collsafe._step.checking.row_statistics import Statistics
from collsafe._step.checking.terms import TermTracker
from collsafe._torch import internals, survey

# This code runs in the midst of the user's step, and can be interrupted wherever the step can.
__protected__ = False

FLOAT32_EPSILON = torch.finfo(torch.float32).eps
_TENSOR_FLOAT32_EPSILON = torch.finfo(torch.float16).eps
"""TF32, in which a GPU may compute with float32 tensors, has as many digits as float16."""
_MEASURING = frozenset({"norm", "linalg_vector_norm", "sum", "mean", "max", "min"})
_SCALING = frozenset({"mul_", "div_", "clamp_", "clamp_min_", "clamp_max_", "allreduce_"})


class OperatorWatch(TorchDispatchMode):
    """Inside a piece, holds the draws still, and follows the loss's terms and the precision.

    Between pieces it looks out for the first use of a gradient. That is where the program begins
    its update, even one that it makes by hand, and so where a check's run must end.
    """

    supports_higher_order_operators = True

    def __init__(self, before_use_of_gradient: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._before_use_of_gradient = before_use_of_gradient
        self._thread = threading.get_ident()
        self._gradient_addresses: set[int] = set()
        self.is_in_piece = False
        self.has_seen_operator = False
        """Whether a piece has used torch at all."""
        self.terms = TermTracker()
        self.statistics = Statistics()
        self.epsilon = FLOAT32_EPSILON
        """The rounding step of the coarsest arithmetic in the pieces."""

    def look_out_for(self, gradients: Iterable[torch.Tensor]) -> None:
        self._gradient_addresses = set(_addresses(list(gradients)))

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_plain_operator = isinstance(func, torch._ops.OpOverload)
        if not is_plain_operator or func.is_view:
            return func(*args, **kwargs)

        # Autograd and Gloo take the mode along into their own threads.
        is_program = threading.get_ident() == self._thread and not internals.in_backward()
        if not self.is_in_piece:
            if is_program and self._uses_gradient(func, args):
                self._before_use_of_gradient()
            return func(*args, **kwargs)

        self.has_seen_operator = True
        terms = self.terms.predict(func, args, kwargs) if is_program else None
        result = draws.call_with_draws_held(func, args, kwargs)
        if is_program:
            self.terms.note(func, draws.named_arguments(func, args, kwargs), result, terms)
            self.statistics.note(func, args[0] if args else None, result)
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.epsilon = max(self.epsilon, _epsilon_of(func, result))
        return result

    def _uses_gradient(self, operator: Any, args: Sequence[Any]) -> bool:
        """Whether the call uses a gradient. Measuring or scaling one does not count.

        An accumulation window may go on after its gradients were measured or scaled.
        """
        if self._gradient_addresses.isdisjoint(_addresses(args)):
            return False
        name = operator.overloadpacket.__name__.removeprefix("_foreach_")
        if name in _MEASURING:
            return False
        changes_only_gradients = self._gradient_addresses.issuperset(_addresses(args[:1]))
        return not (name in _SCALING and changes_only_gradients)


def _epsilon_of(operator: Any, result: torch.Tensor) -> float:
    if result.dtype is torch.float32 and not result.is_cpu:
        # Convolutions use TF32 by default, and products of matrices if the program asks for it.
        name = operator.overloadpacket.__name__
        if "convolution" in name or (name.endswith("mm") and internals.may_round_products()):
            return float(_TENSOR_FLOAT32_EPSILON)
    return float(torch.finfo(result.dtype).eps)


def _addresses(values: Iterable[object]) -> Iterator[int]:
    """The storage addresses of the tensors among the values, and in any lists among them."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _addresses(value)
        elif isinstance(value, torch.Tensor):
            local = survey.local_shard(value)
            if local.is_sparse:
                local = local._values()
            if type(local) is torch.Tensor and local.layout is torch.strided and local.numel():
                yield local.untyped_storage().data_ptr()
