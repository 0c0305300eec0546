"""The loop of ``together``, one turn at a time, for a caller that may run a turn's body again."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from collsafe._protocol.sums import Key, Sum
from collsafe._runtime.signals import HeldSignals
from collsafe._uneven.loop import Loop
from collsafe._uneven.turn import Turn


class Setting(NamedTuple):
    """All that a turn's body depends on, apart from its item."""

    turn: Turn
    is_last: bool
    """Whether Accelerate's loaders say that the loop ends with it."""


class Memory(NamedTuple):
    """What the loop carries from one turn to the next."""

    news: dict[Key, Sum]
    idle_in_last_step: frozenset[int]
    has_synced_buffers: bool


class Turns(Loop[Any]):
    """Every body has a block, and so needs all ranks. So idle ranks pad without being called."""

    def __init__(
        self,
        iterable: Iterable[Any],
        target: object,
        stop_on: tuple[signal.Signals, ...],
        pad: bool | Callable[[], Any] | None,
        held: HeldSignals,
    ) -> None:
        super().__init__(iterable, target, stop_on, pad, held)
        self._are_idle_called = True
        self._is_over = False

    def fetch(self, number: int) -> tuple[Setting, Any] | None:
        """Hold the exchange that begins a turn. The item is None for padding."""
        turn = self._next_turn(number)
        if turn is None:
            if self._training is not None:
                self._training.end_loop()
            self.finish()
            return None
        self._share_spare(turn)
        is_last = self._is_last(len(self._team.ranks) - len(turn.idle_ranks))
        return Setting(turn, is_last), None if turn.is_padding else self._source.take()

    def read_alone(self) -> Any:
        """The next item, or None if there is none, with no exchange."""
        self._source.fetch()
        return None if self._source.has_run_out else self._source.take()

    @property
    def has_run_out(self) -> bool:
        return self._source.has_run_out

    @contextlib.contextmanager
    def body_of(self, setting: Setting) -> Iterator[None]:
        """The context in which the body of this turn, or of an earlier one, runs."""
        self._loader.at_last_batch = setting.is_last
        try:
            if self._may_pad:
                self._begin_body(setting.turn, call=None)
            yield
        finally:
            self._end_body()
            if self._is_over:
                self._loader.finish()
        if self.body.has_failed_here:
            self._source.wants_spare = True

    def padding(self, turn: Turn) -> Any:
        """A new item to pad with. Call it inside ``body_of``."""
        return self._take(turn)

    def finish(self) -> None:
        self._is_over = True
        self._loader.finish()

    def close(self) -> None:
        """No body is going to run any more."""
        self.finish()
        self._source.close()

    def memory(self) -> Memory:
        if self._training is None:
            return Memory(self._news, frozenset(), False)
        return Memory(self._news, *self._training.memory())

    def recall(self, memory: Memory, wrappers: Iterable[Any], with_news: bool) -> None:
        """Go back to a ``memory``. ``wrappers`` are the DDP modules that sync buffers."""
        if with_news:
            self._news = memory.news
        if self._training is not None:
            synced = wrappers if memory.has_synced_buffers else ()
            self._training.recall(memory.idle_in_last_step, synced)
