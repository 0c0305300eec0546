"""Decisions in a training loop that all ranks must take alike.

Each rests on ``add_up`` in ``_recovery/exchange.py``: every rank gives numbers by key, and all get
the same sums, without using a process group of the training. The numbers come from a function that
``add_up`` calls inside a block, so an error in making them, such as a bad argument or a broken
loader, is raised on every rank.
"""

from __future__ import annotations

import decimal
import math
import numbers
import reprlib
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from collsafe._protocol.sums import MAX_KEYS, Key, Sum, Weighted
from collsafe._recovery.exchange import add_up, team_of
from collsafe._runtime import signals
from collsafe._uneven import body
from collsafe._uneven.loop import Loop

_T = TypeVar("_T")
_K = TypeVar("_K", bound=Key)

_MAX_KEY_CHARACTERS = 200


def any_rank(flag: object, target: object = None) -> bool:
    """True on every rank if ``flag`` is true on any. Every rank of ``target`` must call it.

    Args:
        flag: Anything that has a truth value, such as a tensor of one element.
        target: The ranks that take part, as for ``agree_raise``.

    Raises:
        RankError: A rank's flag has no truth value, or a rank never makes the call.
    """

    def raised_flag() -> dict[Key, float]:
        return {"flag": 1.0} if flag else {}

    return bool(add_up(team_of(target), "any_rank()", raised_flag))


def reduce_metrics(
    metrics: Mapping[_K, Any], target: object = None, *, weight: Any = 1
) -> dict[_K, float]:
    """The mean of each metric over the ranks that have it, the same on every rank. Every rank must
    call it.

    One rank's NaN makes that mean NaN. A bad value on any rank raises on all. A rank that is on
    the padding of ``together`` is left out.

    Args:
        metrics: Keys may differ between ranks. A value is a real number, a tensor or array of one
            element, or None for no value.
        target: The ranks that take part, as for ``agree_raise``.
        weight: How much this rank's values count, such as its number of examples. With 0 they are
            left out.

    Returns:
        A dict with a float for each key for which any rank gave a value.

    Raises:
        RankError: A rank gave a bad value or weight, or never makes the call.
    """

    def weighted_metrics() -> dict[Key, Weighted]:
        scalars = _checked_metrics(metrics)
        factor = _checked_scalar("weight", weight)
        if not 0 <= factor < math.inf:
            raise ValueError(
                f"weight must be a number from 0, such as a count of examples, not {factor}."
            )
        loop_body = body.running()
        if not factor or (loop_body is not None and not loop_body.gives_metrics):
            return {}
        return {key: Weighted(value, factor) for key, value in scalars.items()}

    sums: dict[Any, Sum] = add_up(team_of(target), "reduce_metrics()", weighted_metrics)
    if len(sums) > MAX_KEYS:
        raise ValueError(
            f"The ranks have over {MAX_KEYS} different metrics between them. Split the call."
        )
    return {key: summed.total / summed.weight for key, summed in sums.items()}


def _checked_metrics(metrics: object) -> dict[Key, float]:
    """The metrics that have a value, as floats."""
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"reduce_metrics takes a dict, not {type(metrics).__name__}. "
            "With nothing to add, pass {}."
        )
    if len(metrics) > MAX_KEYS:
        raise ValueError(
            f"reduce_metrics takes at most {MAX_KEYS} metrics in one call, not {len(metrics)}."
        )
    return {
        _checked_key(key): _checked_scalar(key, value)
        for key, value in metrics.items()
        if value is not None
    }


def _checked_key(key: object) -> Key:
    if isinstance(key, numbers.Integral):
        return int(key)
    if not isinstance(key, str) or len(key) > _MAX_KEY_CHARACTERS:
        raise TypeError(
            "A metric's key is an integer or a string of at most "
            f"{_MAX_KEY_CHARACTERS} characters, not {reprlib.repr(key)}."
        )
    return key


def _checked_scalar(key: object, value: Any) -> float:
    """A real number, or a tensor or array of one element, as a float. ``key`` is for the error."""
    number = value
    shape = getattr(value, "shape", None)
    if shape is not None:
        if any(size != 1 for size in shape):
            raise ValueError(
                f"The metric {key!r} has shape {list(shape)}, and must be a scalar. "
                "Reduce it, as by .mean()."
            )
        number = value.item()
    if not isinstance(number, numbers.Real | decimal.Decimal):
        raise TypeError(
            f"The metric {key!r} must be a real scalar or None, not {reprlib.repr(value)}."
        )
    return float(number)


def check_data(taker: str, iterable: object, pad: object) -> None:
    """Raise ``TypeError`` for a bad argument of the function named ``taker``."""
    if not (pad is None or isinstance(pad, bool) or callable(pad)):
        raise TypeError(
            "pad is None, True, False or a function that makes an item, "
            f"not a {type(pad).__name__}."
        )
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise TypeError(
            f"{taker} takes an iterable first, not {type(iterable).__name__}: "
            f"{taker}(loader, target)"
        )


class together(Generic[_T]):
    """Yields the items of ``iterable`` in step with the other ranks, however many each has. Every
    rank must loop over it.

    A rank that has run out waits. Once a peer needs it for a collective or a block, it runs the
    iterations that it has missed on *padding*, which is a copy of one of its items. collsafe keeps
    that out of gradients, buffers and ``reduce_metrics``, and scales the other ranks' gradients. So
    each update is that of the real batches alone.

    An error in one rank's loader raises on all. A ``together`` can be looped over again if
    ``iterable`` can.

    Args:
        iterable: This rank's own data.
        target: The ranks that take part, as for ``agree_raise``.
        stop_on: Signals. When any rank gets one, the loop ends on all ranks before the same item.
            The earlier handlers are not called for it, and are put back when the loop ends.
        pad: With False, stop as soon as one rank has run out, and leave the rest of the data
            unused. With True, pad without waiting to be needed. A function does the same, and makes
            the padding for a rank that has no usable item of its own.

    Attributes:
        signal: The signal that ended the last loop, the same on every rank, or None.

    Raises:
        RankError: A rank's loader raised, a rank left the loop by itself, or padding could spoil a
            result. Padding could do so if the loop has no backward pass, and reads neither
            ``padding`` nor ``weight``.
    """

    def __init__(
        self,
        iterable: Iterable[_T],
        target: object = None,
        *,
        stop_on: int | Iterable[int] = (),
        pad: bool | Callable[[], _T] | None = None,
    ) -> None:
        check_data("together", iterable, pad)
        self._iterable = iterable
        self._target = target
        self._stop_on = signals.checked(stop_on)
        self._pad = pad
        self._loop: Loop[_T] | None = None
        """The loop that is running, if any."""
        self.signal: signal.Signals | None = None

    @property
    def padding(self) -> bool:
        """Whether the current item is padding.

        A loop that reads this becomes responsible for keeping the padding out of its own results.
        """
        if self._loop is None:
            return False
        self._loop.body.has_read_padding = True
        return self._loop.body.turn.is_padding

    @property
    def weight(self) -> float:
        """0 for padding, and 1 for a real item. To read it counts as reading ``padding``.

        In a program without torch, collsafe cannot scale the gradients. The weight of a real item
        is then the number of ranks over the number that have data.
        """
        if self._loop is None:
            return 1.0
        self._loop.body.has_read_padding = True
        return self._loop.weight

    def __len__(self) -> int:
        """The length of this rank's iterable, for progress bars.

        The loop is longer where it pads, and with ``pad=False`` it may be shorter.
        """
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        # Otherwise Python would ask ``__len__``, which raises for an iterable that has no length.
        return True

    def __iter__(self) -> Iterator[_T]:
        loop = Loop(self._iterable, self._target, self._stop_on, self._pad)
        self._loop = loop
        self.signal = None
        try:
            yield from loop.run()
        finally:
            self.signal = loop.signal
            if self._loop is loop:
                self._loop = None
