"""What a Lightning step adds to: its logs, its metrics, and the lists and counts on its module.

A retry runs the step again, and in pieces. None of these may count a row twice because of that.
"""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from collsafe._batches.pieces import Piece, first_length
from collsafe._torch import survey
from collsafe.integrations._shared.merging import SUM, Extreme, Numbers, Rule
from collsafe.integrations._shared.wrapping import Wrapping, wrapped

_MAX_ITEMS = 1024
"""A larger tensor or dict on the module is taken for a constant."""
_RULES: dict[str, Rule] = {"sum": SUM, "max": Extreme.MAX, "min": Extreme.MIN}
"""By ``reduce_fx``, which says how to merge batches, and so most likely how to merge pieces."""


class LogsSnapshot:
    """The logged results at one moment. Lightning rebinds their tensors, so none is copied."""

    def __init__(self, trainer: Any) -> None:
        self._results = {} if trainer._results is None else trainer._results
        self._states = {key: vars(result).copy() for key, result in self._results.items()}

    def restore(self) -> None:
        for key in self._results.keys() - self._states.keys():
            del self._results[key]
        for key, state in self._states.items():
            vars(self._results[key]).update(state)


class MetricsSnapshot:
    """The module's attributes, its torchmetrics and its logged results, at one moment."""

    def __init__(self, trainer: Any) -> None:
        module = trainer.lightning_module
        self._logs = LogsSnapshot(trainer)

        # Find the base class by name, since Lightning has two packages.
        base = next(cls for cls in type(module).__mro__ if cls.__name__ == "LightningModule")
        self._tables = [_SavedTable(vars(module), _MAX_ITEMS, _attribute_names(base))]
        self._tables += [_state_of(metric) for _, metric in named_metrics(module)]

    def restore(self) -> None:
        self._logs.restore()
        for table in self._tables:
            table.restore()


def named_metrics(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """The torchmetrics in a module, with their paths."""
    return [(path, part) for path, part in module.named_modules() if "_update_count" in vars(part)]


def _state_of(metric: Any) -> _SavedTable:
    return _SavedTable(vars(metric), math.inf, _attribute_names(torch.nn.Module))


@functools.cache
def _attribute_names(framework_class: type) -> frozenset[str]:
    """The attributes that the framework itself gives to each object of this class."""
    return frozenset(vars(framework_class()))


class _SavedTensor(NamedTuple):
    tensor: torch.Tensor
    values: torch.Tensor

    def restored(self) -> torch.Tensor:
        """The tensor itself wherever possible, since other objects may refer to it too."""
        tensor = self.tensor
        if tensor.is_leaf and tensor.requires_grad:
            return tensor  # It is a weight, which only its optimizer changes.
        is_writable = survey.is_plain(tensor) and not (
            tensor.requires_grad or tensor.is_inference()
        )
        if not (is_writable and tensor.is_contiguous() and tensor.shape == self.values.shape):
            return self.values.clone()  # The next try may write to it, and may fail too.
        if not tensor.equal(self.values):  # A needless write would count as the step's.
            tensor.copy_(self.values)
        return tensor


class _SavedTable:
    """The numbers, tensors and lists in an object's attributes, or in a dict among those.

    A list is taken to change only at its end, so only its end is saved.
    """

    def __init__(
        self,
        table: dict[Any, Any],
        max_tensor_size: float,
        left_out: Container[str] = (),
        is_inner_dict: bool = False,
    ) -> None:
        self._table = table
        self._keys = set(table)
        self._is_inner_dict = is_inner_dict
        self._values: dict[Any, Any] = {}
        self._list_ends: dict[Any, tuple[int, list[Any]]] = {}
        """For each list: the index at which its saved end begins, and the items from there."""
        self._inner_dicts: list[_SavedTable] = []

        for key, value in table.items():
            if key in left_out:
                continue
            if isinstance(value, numbers.Number):
                self._values[key] = value
            elif type(value) is torch.Tensor and value.numel() <= max_tensor_size:
                self._values[key] = _SavedTensor(value, value.detach().clone())
            elif type(value) is list:
                self._values[key] = value
                start = max(0, len(value) - _MAX_ITEMS)
                self._list_ends[key] = (start, value[start:])
            elif not is_inner_dict and _is_small_dict(value):
                self._inner_dicts.append(_SavedTable(value, max_tensor_size, is_inner_dict=True))

    def restore(self) -> None:
        if self._is_inner_dict:
            for key in self._table.keys() - self._keys:
                del self._table[key]
        for key, value in self._values.items():
            self._table[key] = value.restored() if isinstance(value, _SavedTensor) else value
        for key, (start, items) in self._list_ends.items():
            self._values[key][start:] = items
        for inner in self._inner_dicts:
            inner.restore()


def _is_small_dict(value: Any) -> bool:
    return type(value) in (dict, defaultdict) and len(value) <= _MAX_ITEMS


class _Logged(NamedTuple):
    """Names a logged number. A hook may log the same name more than once for a batch."""

    hook: str
    name: str
    earlier_calls: int

    def __str__(self) -> str:
        return f"the logged value {self.name!r}"


class _LogCall(NamedTuple):
    piece: Piece
    piece_index: int
    value: Any
    options: dict[str, Any]


class HeldLogs:
    """Holds back what the pieces of a batch log, and logs it once, as the whole batch would."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._calls: dict[_Logged, list[_LogCall]] = defaultdict(list)
        self._piece_count = 0

    @contextlib.contextmanager
    def holding(self, piece: Piece, counts: bool, is_replay: bool = False) -> Iterator[None]:
        """A context around one piece. Unless it ``counts``, all that it adds to is put back.

        If the piece ``is_replay``, the next pieces must see what it adds to metrics and attributes,
        so the caller drops that later.
        """

        index = self._piece_count
        self._piece_count += 1
        call_counts: Counter[tuple[str, str]] = Counter()

        def hold(plain: object, hook: str, name: str, value: Any, **options: Any) -> None:
            if piece.is_repeat:
                return
            if torch.is_tensor(value):
                value = value.detach()
            logged = _Logged(hook, name, call_counts[hook, name])
            call_counts[hook, name] += 1
            self._calls[logged].append(_LogCall(piece, index, value, options))

        before = None if counts or is_replay else MetricsSnapshot(self._trainer)
        wrappings: list[Wrapping] = []
        if self._trainer._results is not None:  # There are none in ``predict``.
            wrappings.append((self._trainer._results, "log", hold))
        with wrapped(wrappings):
            yield
        if before is not None:
            before.restore()

    def add_to(self, numbers: Numbers) -> None:
        """Add the logged numbers. A logged torchmetric is none: all pieces have added to it."""
        for logged, calls in self._calls.items():
            if not torch.is_tensor(calls[-1].value):
                continue
            for call in calls:
                numbers.add(logged, call.piece_index, call.value)
            reduce_fx = calls[-1].options["reduce_fx"]  # A function, or the name of one.
            reduction = getattr(reduce_fx, "__name__", reduce_fx).lower()
            if reduction in _RULES:
                numbers.likely_rules[logged] = _RULES[reduction]

    def names_from_hooks(self) -> set[Hashable]:
        """The names of what a hook around backward has logged, and not the step itself."""
        return {logged for logged in self._calls if logged.hook != "training_step"}

    def flush(self, merged: Mapping[Hashable, Any], unknown: Collection[Hashable] = ()) -> None:
        """Log the whole batch's numbers, which have the names that ``add_to`` gave them."""
        for logged, calls in self._calls.items():
            if logged in unknown:
                earlier = self._trainer._results.get(f"{logged.hook}.{logged.name}")
                if earlier is not None:
                    earlier._forward_cache = None  # Or the loggers would get it for this step too.
                continue
            options = dict(calls[-1].options)
            # If each piece has given its own rows as the batch size, give the whole batch's.
            sizes = [call.options["batch_size"] for call in calls]
            if None not in sizes and sizes == [first_length(call.piece.batch) for call in calls]:
                options["batch_size"] = sum(sizes)
            value = merged.get(logged, calls[-1].value)
            self._trainer._results.log(logged.hook, logged.name, value, **options)
