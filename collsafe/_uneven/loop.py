"""One pass over the data of all ranks, as a sequence of exchanges.

The package's docstring defines the terms. Each turn begins with an exchange in which the ranks
fetch their items, and learn who is idle. If some are, and have not been called yet, a second
exchange follows, in which the idle ranks wait. A rank with data joins that exchange at its first
contact in the body, or else at the body's end:

- If no rank has made a contact, the idle ranks have missed the turn, and the next one begins.
- If one has, that is the call. The idle ranks run the body on padding for each turn that they have
  missed, while the others wait. Then all go on with the present turn, and from then on the idle
  ranks pad without being asked.
- If all ranks with data have left the loop, as by ``break``, the idle ranks leave too.

So no rank begins a collective while another is in an exchange, and every wait is that of a block,
with its timeout and its diagnosis.

An exchange has the turn's number in its name, so that a rank which has broken out cannot meet the
others from its next loop.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

from collsafe import _settings
from collsafe._backends import choice
from collsafe._frameworks.accelerate import LoaderState
from collsafe._protocol.sums import Key, Sum
from collsafe._recovery.exchange import add_up, team_of
from collsafe._runtime import contacts, signals
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._settings import log
from collsafe._uneven import body
from collsafe._uneven.source import Source
from collsafe._uneven.stopper import Stopper
from collsafe._uneven.turn import Turn

if TYPE_CHECKING:
    from collsafe._uneven.training import Training

_T = TypeVar("_T")

# What a rank says as it fetches. An idle one also sets its bit, under a key that is an integer.
_AT_LAST_ITEM = "last"
"""Accelerate's loader says that this item is its last."""
_WANTS_SPARE = "no item"
_LOADER_STOPPED = "stopped"
"""A signal of ``stop_on`` has killed a worker that had no shield, so there is no item."""
_NEVER_TRAINED = "never trained"
"""This rank objects if the loop ends now, since it has padded with no backward pass so far."""
_RANKS_PER_KEY = 48
"""How many ranks' bits share one key. The sums are floats, which hold 48 bits exactly."""

# What a rank with data says to those that wait
_CALL = "call"
_LEFT = "left"

_ITEMS_LEFT = "items left"


class Loop(Generic[_T]):
    """This rank's side of the pass. The arguments are those of ``together``."""

    def __init__(
        self,
        iterable: Iterable[_T],
        target: object,
        stop_on: tuple[signal.Signals, ...],
        pad: bool | Callable[[], _T] | None,
        held: signals.HeldSignals | None = None,
    ) -> None:
        team = team_of(target)
        self._team = team
        self._iterable = iterable
        self._stops_at_shortest = pad is False
        self._may_pad = pad is not False and len(team.ranks) > 1
        self.body = body.Body(team.rank)
        self.signal: signal.Signals | None = None
        """The signal that has ended the loop."""

        self._held = held or signals.HeldSignals()
        self._stopper = Stopper(team, self._held, stop_on, self.body.check)
        self._source = Source(iterable, self._held, self._may_pad, pad if callable(pad) else None)
        self._loader = LoaderState(iterable)
        self._news: dict[Key, Sum] = {}
        """What the ranks have said at the start of the present turn."""
        self._turns_missed = 0
        self._are_idle_called = bool(pad) or not _are_contacts_seen(target)

        self._training: Training | None = None
        if self._may_pad and sys.modules.get("torch"):
            from collsafe._uneven import hooks, training

            self._install_hooks = hooks.install
            self._training = training.Training(team, self.body, bool(pad), self._end_body)

    @property
    def weight(self) -> float:
        """What the body may multiply its loss by."""
        turn = self.body.turn
        if turn.is_padding:
            return 0.0
        # Without torch there is no backward pass in which collsafe could do the scaling.
        return turn.scale if self._training is None else 1.0

    def run(self) -> Generator[_T, None, None]:
        """Yield this rank's items, and padding where that is needed."""
        outer_body = body.running()
        if outer_body is not None:
            outer_body.has_run_inner_loop = True
        try:
            yield from self._run_turns()
        finally:
            self._loader.finish()
            if self._team.is_spoiled():
                self._held.drop_warnings()
            self._held.release()

    def _run_turns(self) -> Generator[_T, None, None]:
        for number in itertools.count():
            turn = self._next_turn(number)
            if turn is None:
                break

            ranks_with_data = len(self._team.ranks) - len(turn.idle_ranks)
            call = None
            if self._are_idle_called:
                self._share_spare(turn)
            elif turn.is_padding:
                answers = self._meet_idle_ranks(turn, {})
                if _LEFT in answers and answers[_LEFT].ranks == ranks_with_data:
                    return
                if _CALL not in answers:
                    self._turns_missed += 1
                    contacts.items_sat_out += 1
                    continue
                yield from self._catch_up(turn)
            elif turn.idle_ranks:
                call = functools.partial(self._call_idle_ranks, turn)

            self._loader.at_last_batch = self._is_last(ranks_with_data)
            yield from self._run_body(turn, call)

        if self._training is not None:
            self._training.end_loop()

    # The start of a turn

    def _next_turn(self, number: int) -> Turn | None:
        """Fetch the items of a turn. Returns None, on all ranks, if the loop is over."""
        # Signals have an exchange of their own, before the fetch. A loader that is saved after the
        # signal must not have moved past an item that was never used.
        self.signal = self._stopper.agreed_signal(f"together(), before item {number}")
        if self.signal is not None:
            return None

        turn = self._begin_turn(number)
        if _LOADER_STOPPED not in self._news:
            ranks_with_data = len(self._team.ranks) - len(turn.idle_ranks)
            if ranks_with_data and not (turn.idle_ranks and self._stops_at_shortest):
                return turn
            if ranks_with_data:
                self._warn_of_items_left(turn)
            if _NEVER_TRAINED in self._news:
                self.body.object_unless_training()
                self._raise_objections("together(), after the last item")
        self.signal = self._stopper.agreed_signal("together(), at the end")
        return None

    def _begin_turn(self, number: int) -> Turn:
        # Usually no rank has news. Once one is idle, it has news in every turn.
        name = f"together(), item {number}"
        self._news = add_up(self._team, name, self._fetch, is_rare=not self._news)
        if not self._news:
            return Turn(number)
        idle = _idle_ranks_in(self._news)
        size = len(self._team.ranks)
        scale = size / max(1, size - len(idle))
        return Turn(number, idle, self._source.has_run_out, scale)

    def _fetch(self) -> dict[Key, float]:
        """Fetch the next item. Returns this rank's news for the exchange, usually empty."""
        self.body.check()
        try:
            self._source.fetch()
        except RuntimeError as error:
            if self._held.is_signals_doing(error):
                return {_LOADER_STOPPED: 1.0}
            raise
        if not self._source.has_run_out:
            return {_AT_LAST_ITEM: 1.0} if self._loader.at_last_batch else {}

        key, bit = divmod(self._team.rank, _RANKS_PER_KEY)
        news: dict[Key, float] = {key: float(1 << bit)}
        if self._source.wants_spare:
            news[_WANTS_SPARE] = 1.0
        if self.body.may_have_counted_padding:
            news[_NEVER_TRAINED] = 1.0
        return news

    def _is_last(self, ranks_with_data: int) -> bool:
        """Whether Accelerate's loaders say that the loop ends with this turn."""
        at_last_item = self._news.get(_AT_LAST_ITEM)
        if at_last_item is None:
            return False
        return self._stops_at_shortest or at_last_item.ranks == ranks_with_data

    def _share_spare(self, turn: Turn) -> None:
        """See that the idle ranks have an item to pad with. All ranks call it before any pads."""
        if _WANTS_SPARE not in self._news:
            return
        source = self._source
        lender = next(rank for rank in self._team.ranks if rank not in turn.idle_ranks)

        def offer() -> dict[Key, float]:
            description = source.describe_item() if self._team.rank == lender else None
            return {} if description is None else {description: 1.0}

        offered = add_up(self._team, "together(), an item to imitate", offer)

        def accept() -> dict[Key, float]:
            if turn.is_padding and source.wants_spare:
                source.replace_spare(next(map(str, offered), None))
            return {}

        add_up(self._team, "together(), padding", accept)

    # The body

    def _run_body(self, turn: Turn, call: Callable[[], None] | None) -> Generator[_T, None, None]:
        """Yield one item. ``call`` is given if idle ranks wait to hear whether they are needed."""
        if not self._may_pad:
            yield self._source.take()  # No variable holds the item, so the body can free it.
            return
        try:
            self._begin_body(turn, call)
            try:
                yield self._take(turn)
            finally:
                self._end_body()
        except GeneratorExit:
            self._leave_early(turn)
            raise
        if self.body.has_failed_here:
            self._source.wants_spare = True
        if self.body.call is not None:
            self._answer_idle_ranks(turn, {})

    def _take(self, turn: Turn) -> _T:
        item = self._source.take()
        if turn.is_padding and self._training is not None:
            self._training.step_check.follow(item, self._source.spare.latest)
        return item

    def _begin_body(self, turn: Turn, call: Callable[[], None] | None) -> None:
        # ``Training`` must listen first. An objection that it finds to a collective is then raised
        # by the very exchange in which the body calls the idle ranks for that collective.
        if self._training is not None:
            self._install_hooks(turn)
            self._training.begin_turn(turn)
        self.body.begin_turn(turn, call)

    def _end_body(self) -> None:
        if self.body not in contacts.listeners:
            return
        self.body.end_turn()
        if self._training is not None:
            self._training.end_turn()

    def _leave_early(self, turn: Turn) -> None:
        """The body has ended the loop, by ``break`` or an exception. Nothing can be raised here."""
        self.body.object_unless_training()
        if self.body.objection:
            log.warning("collsafe: the loop has ended early. %s", self.body.objection)
        # The garbage collector may close the loop in any thread, and as the interpreter ends.
        if self.body.call is None or not self.body.is_own_thread() or sys.is_finalizing():
            return
        # If a block around the loop has failed, or the job has ended, the next exit says so.
        with contextlib.suppress(Exception, Unwind):
            self._meet_idle_ranks(turn, {_LEFT: 1.0})

    # Idle ranks that have not been called

    def _meet_idle_ranks(self, turn: Turn, answer: Mapping[Key, float]) -> dict[Key, Sum]:
        """Hold the exchange in which idle ranks wait. Returns the answers of ranks with data."""
        name = f"together(), item {turn.number}, where ranks without data wait (see pad=True)"
        return add_up(self._team, name, lambda: answer)

    def _call_idle_ranks(self, turn: Turn) -> None:
        """Tell the idle ranks to pad. This runs inside the body, at its first contact."""
        try:
            self._answer_idle_ranks(turn, {_CALL: 1.0})
        except BaseException:
            # The loop is over on the idle ranks. End the body here too, since the traceback may
            # keep the loop's iterator alive, and so put off its cleanup.
            self._end_body()
            raise

    def _answer_idle_ranks(self, turn: Turn, answer: Mapping[Key, float]) -> None:
        """Answer from a rank with data. If any rank calls the idle, wait until they catch up."""
        if _CALL in self._meet_idle_ranks(turn, answer):
            self._are_idle_called = True
            self._share_spare(turn)
            self._await_catch_up(turn)

    def _catch_up(self, turn: Turn) -> Generator[_T, None, None]:
        """On an idle rank that has been called: yield padding for the turns that it has missed."""
        self._are_idle_called = True
        self._share_spare(turn)
        self._loader.at_last_batch = False
        # Even those in which no peer has trained: a loop that resumes counts them.
        for number in range(turn.number - self._turns_missed, turn.number):
            yield from self._run_body(turn._replace(number=number, is_missed=True), call=None)
            if self.body.objection:
                break
        self._await_catch_up(turn)

    def _await_catch_up(self, turn: Turn) -> None:
        self._raise_objections(f"together(), padding up to item {turn.number}")

    def _raise_objections(self, exchange_name: str) -> None:
        add_up(self._team, exchange_name, self.body.check)

    # With ``pad=False``

    def _warn_of_items_left(self, turn: Turn) -> None:
        """Have the first rank log how much data has not been used. Every rank must call it."""
        team = self._team
        ranks_with_more = len(team.ranks) - len(turn.idle_ranks)

        def count_items_left() -> dict[Key, float]:
            if turn.is_padding:
                return {}
            try:
                length = len(self._iterable)  # type: ignore[arg-type]
            except (TypeError, NotImplementedError):
                return {}
            return {_ITEMS_LEFT: float(max(1, length - turn.number))}

        items_left = add_up(team, "together(), what is left", count_items_left).get(_ITEMS_LEFT)
        if team.rank != team.ranks[0]:
            return

        who = f"rank {min(turn.idle_ranks)}"
        if len(turn.idle_ranks) > 1:
            who += f" and {len(turn.idle_ranks) - 1} more"
        amount = "more"
        if items_left is not None and items_left.ranks == ranks_with_more:
            amount = f"{items_left.total:.0f} left in all"
        log.warning(
            "collsafe: the data is uneven: %s ran out after %d items, while %d of %d ranks had %s",
            who,
            turn.number,
            ranks_with_more,
            len(team.ranks),
            amount,
        )


def _are_contacts_seen(target: object) -> bool:
    """Whether collsafe sees the contacts of this target's ranks.

    If it does not, idle ranks must pad at once. A peer could otherwise hang in a collective, and
    never call them.
    """
    if _settings.latest.disable:
        return False
    if not choice.is_communicator(target):
        return choice.torch_world() is not None
    # The import is late, since that module imports mpi4py.
    from collsafe._backends.mpi.wrapping import Guarded

    return isinstance(target, Guarded)


def _idle_ranks_in(news: Mapping[Key, Sum]) -> frozenset[int]:
    """The ranks that have set their bit."""
    return frozenset(
        key * _RANKS_PER_KEY + bit
        for key, bits in news.items()
        if isinstance(key, int)
        for bit in range(_RANKS_PER_KEY)
        if int(bits.total) >> bit & 1
    )
