"""Under ``collsafe run``: watch a rank from the import of torch until it has its process group.

No monitor runs yet, so a thread of its own does that. For a start that is quick, the thread only
sleeps. After that it keeps a note in the store on where the rank is. A rank that has waited for
long in ``init_process_group`` reads all notes, and logs who is late or ends the job. One rank does
so for all: the first that gets a ``Notice`` into the board's news.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn

from collsafe import _settings
from collsafe._protocol import report, timing, wire
from collsafe._protocol.diagnosis import starts
from collsafe._protocol.diagnosis.looks import Reminder
from collsafe._protocol.messages import Answer, Event, Fatal, Notice, State, Verdict
from collsafe._runtime import ending, launchers, orphans
from collsafe._runtime.cpython import frames
from collsafe._runtime.launchers import Place
from collsafe._runtime.lookout import warn
from collsafe._runtime.system import AwakeClock, System
from collsafe._store.client import StoreLost
from collsafe._store.start_board import Location, StartBoard, UnknownProtocol

__protected__ = True

_QUIET_SHARE = 0.25
"""The store is left alone for this share of the time until the first warning or the timeout."""
_MAX_NOTES_READ_LATER = 64
_POLLS_BEFORE_END = 2
_POLLS_OF_STORES_HOST = 5
_THE_END = "the end"
"""What a notice is about if its rank is going to end the job, once it has read the notes."""

Address = tuple[str, int]


class Meeting(NamedTuple):
    """What a call of ``init_process_group`` was given, or takes from the environment."""

    place: Place
    address: Address | None
    """That of the store. None if the ranks meet in another way, such as through a file."""
    timeout: float
    """collsafe's own for this call, in seconds. Infinite unless the user has chosen one."""


_lives = 0
"""How many default process groups this process has made."""
_early_watch: _Watch | None = None
_latest_location: Location | None = None


def address_from_environment() -> Address | None:
    host = os.environ.get("MASTER_ADDR")
    port = os.environ.get("MASTER_PORT", "")
    return (host, int(port)) if host and port.isdecimal() and int(port) < 1 << 16 else None


def expect_meeting(timeout: float) -> None:
    """Watch the main thread from now on, if a launcher has told it to meet other ranks."""
    global _early_watch
    place = launchers.launched_as()
    if place is not None and place.size > 1 and address_from_environment() and not _early_watch:
        _early_watch = _Watch(Meeting(place, None, timeout), is_inside=False)


@contextlib.contextmanager
def meeting(details: Meeting) -> Iterator[None]:
    """Watch the calling thread while it is in ``init_process_group``."""
    global _early_watch, _latest_location, _lives
    was_slow = False
    if _early_watch is not None:
        was_slow = _early_watch.stop(withdraws_note=False)
        _early_watch = None

    watch = _Watch(details, is_inside=True, is_slow=was_slow)
    try:
        yield
    except Exception:
        watch.stop()
        watch.let_process_end()
        watch.explain_failure()
        raise
    finally:
        watch.stop()
    _latest_location = watch.location()
    _lives += 1


def notes_of(ranks: Iterable[int]) -> dict[int, Answer]:
    """Return where these ranks are, if they have yet to get through the last start.

    With NCCL, ``init_process_group`` may wait for nobody. The wait is then in the first collective.
    """
    return _read_notes(_latest_location, sorted(ranks)[:_MAX_NOTES_READ_LATER])


def _read_notes(location: Location | None, ranks: Iterable[int]) -> dict[int, Answer]:
    if location is None:
        return {}
    try:
        with contextlib.closing(StartBoard(location)) as board:
            return board.notes(ranks)
    except (StoreLost, wire.MalformedRecord):
        return {}


class _Watch:
    """Follows one thread, either on its way to ``init_process_group`` or inside that."""

    def __init__(self, details: Meeting, is_inside: bool, is_slow: bool = False) -> None:
        """``is_slow`` says that the rank has left a note already, which has to be replaced."""
        self._meeting = details
        self._is_inside = is_inside
        self._is_slow = is_slow
        self._life = _lives
        self._pid = os.getpid()
        self._ident = threading.get_ident() if is_inside else threading.main_thread().ident or 0

        self._waited = 0.0
        self._reminder = Reminder()
        self._end_foretold_at = math.inf
        """When a peer said that it is about to end the job."""
        self._board: StartBoard | None = None
        self._no_store = ""
        self._is_store_foreign = False

        self._withdraws_note = True
        self._is_stopped = threading.Event()
        self._is_ending = False
        self._thread = System().start("start", self._run)

    # In the program's thread

    def stop(self, withdraws_note: bool = True) -> bool:
        """End the watch, without waiting for its thread. Return whether the start has been slow."""
        if os.getpid() != self._pid:
            return False  # A fork has no such thread.
        self._withdraws_note = withdraws_note
        self._is_stopped.set()
        return self._is_slow

    def let_process_end(self) -> None:
        """Wait if the watch is ending the process, since torch's error would hide the cause."""
        if self._is_ending:
            self._thread.join(timing.PROBE_WAIT)

    def explain_failure(self) -> None:
        """Log who is late, when torch has given up after a long wait, as at its own timeout."""
        if self._waited >= timing.FIRST_CALL:
            self._is_slow = True
            notes = _read_notes(self.location(), range(self._meeting.place.size))
            warn(starts.warning(self._start(notes)))

    def location(self) -> Location | None:
        # Before the call, the program may yet change the variables.
        address = self._meeting.address if self._is_inside else address_from_environment()
        if address is None or self._is_store_foreign:
            return None
        return Location(*address, self._life)

    # In the watch's thread

    def _run(self) -> None:
        clock = AwakeClock(System())
        quiet = _QUIET_SHARE * min(_settings.latest.warn_after, self._meeting.timeout)
        while not self._is_stopped.wait(timing.START_POLL):
            self._waited = clock.now()
            if not self._is_slow:
                if self._waited < quiet:
                    continue
                if not self._is_inside and _is_child_of_rank():
                    return
                self._is_slow = True
            self._take_turn()

        if self._board is not None:
            with contextlib.closing(self._board), contextlib.suppress(StoreLost):
                if self._withdraws_note:
                    self._board.withdraw_note()

    def _take_turn(self) -> None:
        try:
            board = self._connect()
            if board is not None:
                self._exchange_news(board)
                self._judge(board)
                return
        except UnknownProtocol:
            self._is_store_foreign = True
        except (StoreLost, wire.MalformedRecord) as error:
            self._no_store = self._describe_silence(error)
        self._disconnect()
        self._judge(None)

    def _connect(self) -> StartBoard | None:
        location = self.location()
        if self._board is not None and self._board.location != location:
            self._disconnect()
        if self._board is None and location is not None:
            self._board = StartBoard(location)
            self._no_store = ""
        return self._board

    def _disconnect(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None

    def _describe_silence(self, error: Exception) -> str:
        location = self.location()
        if location is None:
            return ""
        host = "torchrun" if launchers.is_store_in_torchrun_agent() else "rank 0"
        address = f"{location.host}:{location.port}"
        return f", and cannot reach the store that {host} is to open at {address} ({error})"

    def _exchange_news(self, board: StartBoard) -> None:
        board.post(self._note())
        event = board.news()
        if event is None:
            return
        if isinstance(event.body, Fatal):
            self._end(event.body.verdict)
        elif isinstance(event.body, Notice) and event.body.about == _THE_END:
            self._end_foretold_at = self._waited
        elif isinstance(event.body, Notice):
            self._reminder.given(self._waited, event.body.idle)

    def _judge(self, board: StartBoard | None) -> None:
        """Log a warning or end the job, if that is due and no peer does it."""
        waited = self._waited
        place, _, timeout = self._meeting
        is_over = waited >= timeout
        is_due = is_over or self._reminder.is_due(waited, waited, _settings.latest.warn_after)
        is_left_to_peer = 0 <= waited - self._end_foretold_at < timing.PROBE_WAIT
        if not self._is_inside or not is_due or is_left_to_peer:
            return

        notes = {}
        if board is not None:
            notice = Notice(place.rank, waited, about=_THE_END if is_over else "")
            if not board.announce(Event(0, notice)):
                return
            notes = board.notes(range(place.size))
        if self._is_stopped.is_set():
            return
        if not is_over:
            self._reminder.given(waited, waited)
            warn(starts.warning(self._start(notes)))
            return
        verdict = starts.verdict(self._start(notes), timeout)
        if board is not None:
            board.announce(Event(0, Fatal(verdict)))
        self._end(verdict)

    def _end(self, verdict: Verdict) -> NoReturn:
        """End the process, since nothing can make ``init_process_group`` raise."""
        self._is_ending = True
        rank = self._meeting.place.rank
        ending.tell_torchrun(verdict, rank)
        # The first exit may have the launcher end the peers, and that of rank 0 may take the store
        # away before they have read the news.
        polls = _POLLS_OF_STORES_HOST if rank == 0 else _POLLS_BEFORE_END
        time.sleep(polls * timing.START_POLL)
        ending.end_process(f"collsafe: StallError: {report.render(verdict)}")

    # In either

    def _note(self) -> Answer:
        rank, size = self._meeting.place
        frame = frames.of_thread(self._ident)
        return Answer(
            call=0,
            rank=rank,
            host=socket.gethostname(),
            state=State.BLOCKED if self._is_inside else State.RUNNING,
            operation=f"init_process_group(world_size={size})" if self._is_inside else "",
            site=frames.site(frame),
            stack=frames.stack(frame),
            handling=None if self._is_inside else frames.handling(frames.in_flight(self._ident)),
        )

    def _start(self, notes: dict[int, Answer]) -> starts.Start:
        own = dataclasses.replace(self._note(), idle=self._waited)
        if notes:
            notes[own.rank] = own
        return starts.Start(own, self._meeting.place.size, notes, self._no_store)


def _is_child_of_rank() -> bool:
    """Whether this process has only inherited a rank's variables, as a loader's worker does."""
    parent = orphans.parent()
    try:
        inherited = [f"{name}={os.environ.get(name)}\0" for name in ("RANK", "LOCAL_RANK")]
        if not all(orphans.was_started_with(parent, setting) for setting in inherited):
            return False
        return orphans.has_loaded_torch(parent)
    except OSError:
        return False
