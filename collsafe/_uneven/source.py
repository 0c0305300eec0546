"""One rank's items during a loop, and the item that it pads with."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from collsafe._runtime import signals
from collsafe._runtime.cpython.interrupt import calls_users_code
from collsafe._uneven import lending
from collsafe._uneven.spare import Spare

_T = TypeVar("_T")


class Source(Generic[_T]):
    """Fetches one rank's items, and keeps a spare to pad with.

    The fetched item is held in a list of at most one, since the item may itself be None.
    """

    def __init__(
        self,
        iterable: Iterable[_T],
        held: signals.HeldSignals,
        keeps_spare: bool,
        make_spare: Callable[[], _T] | None,
    ) -> None:
        self._iterable = iterable
        self._iterator: Iterator[_T] | None = None
        self._held = held
        self._keeps_spare = keeps_spare
        self._make_spare = make_spare
        self._fetched: list[_T] = []
        self._spare: Spare[_T] | None = None
        self._items_left: int | None = None
        """By the iterable's length. None if it has none."""
        self.has_run_out = False
        self.wants_spare = True
        """Whether this rank has nothing to pad with, or only an item on which it has failed.

        As padding, that item would fail again, and cost the peers all the rest of their data.
        """

    @calls_users_code
    def fetch(self) -> None:
        """Fetch the next item, if there is one."""
        with self._held.fetching():
            if self.has_run_out:
                return
            # ``iter`` is called here, in an exchange, so that its error reaches all ranks.
            if self._iterator is None:
                self._iterator = iter(self._iterable)
                self._items_left = _length_of(self._iterable) if self._keeps_spare else None
            self._fetched.extend(itertools.islice(self._iterator, 1))

        if not self._fetched:
            self.has_run_out = True
        elif self._keeps_spare:
            self._keep_as_spare(self._fetched[0])

    def _keep_as_spare(self, item: _T) -> None:
        if self._items_left is not None:
            self._items_left -= 1
        if self._spare is None or self.wants_spare or self._items_left == 0:
            self._spare = Spare(item)
        else:
            self._spare.renew(item)
        self.wants_spare = False

    @property
    def spare(self) -> Spare[_T]:
        assert self._spare is not None
        return self._spare

    def take(self) -> _T:
        """The item that was fetched, or else padding."""
        return self.spare.copy() if self.has_run_out else self._fetched.pop()

    def close(self) -> None:
        """Let go of the items, and of the iterator, which ends a loader's workers."""
        self._iterator = None
        self._spare = None
        self._fetched = []

    def describe_item(self) -> str | None:
        """Describe an item for a peer that wants a spare. None if it cannot be imitated."""
        return lending.describe(self.spare.copy())

    @calls_users_code
    def replace_spare(self, description: str | None) -> None:
        """Get something to pad with. ``description`` is of a peer's item, if that can be lent."""
        if self._make_spare is not None:
            self._spare = Spare(self._make_spare())
        elif description is not None:
            self._spare = Spare(lending.imitate(description))
        elif self._spare is None:
            raise ValueError(
                "This rank has no data at all, and so no item to repeat. Nor can it imitate those "
                "of the other ranks, which hold more than tensors, numbers and strings in dicts, "
                "lists and tuples. Give together a function that makes one: pad=lambda: ..."
            )
        self.wants_spare = False


def _length_of(iterable: Iterable[object]) -> int | None:
    try:
        return len(iterable)  # type: ignore[arg-type]
    except Exception:
        return None  # A loader passes the question on to a dataset, which may raise anything.
