"""The thread that keeps a rank's note on one board.

Only this thread touches the board. If the file system hangs, nothing else does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator

from collsafe._protocol import timing
from collsafe._runtime.status import asks, folders, mounts, notes
from collsafe._runtime.status.asks import Asks
from collsafe._runtime.status.folders import Folder, Site
from collsafe._runtime.status.notes import Note, Stack
from collsafe._runtime.status.observer import Observer
from collsafe._runtime.status.stacks import StackReader
from collsafe._runtime.system import System
from collsafe._settings import log

__protected__ = True


class _Seat:
    """The open files of one rank of one job, on one board."""

    def __init__(self, site: Site, name: str, rank: int) -> None:
        self.name = name
        self.rank = rank
        self._is_local = site == folders.local_site()
        with contextlib.ExitStack() as files:
            self._board = files.enter_context(contextlib.closing(site.make_board()))
            self._board.make_folder(name)
            self._job = files.enter_context(contextlib.closing(Folder(name, self._board)))
            is_first = not self._job.has(folders.ALIVE)
            self._ask = _keep_open(self._board, folders.ASK, files)
            self._alive = _keep_open(self._job, folders.ALIVE, files)
            self._holds_lock = folders.take_lock(self._alive, rank)
            self._is_lock_shared = not self._is_local and mounts.shares_locks(self._alive)
            self._relay = None if self._is_local else self._open_relay(files)
            # The job's first rank on a board clears away old jobs.
            self._tidying: Iterator[None] = iter(())
            if is_first:
                now = os.fstat(self._alive).st_mtime
                self._tidying = folders.remove_old_jobs(self._board, name, now)
            self._files = files.pop_all()

    def _open_relay(self, files: contextlib.ExitStack) -> int | None:
        # The ranks of one job may keep their journals in different folders.
        relay_name = f"{folders.RELAY}-{os.fstat(self._board.descriptor).st_ino}"
        try:
            with contextlib.closing(folders.local_site().make_board()) as board:
                board.make_folder(self.name)
                with contextlib.closing(Folder(self.name, board)) as job:
                    return _keep_open(job, relay_name, files)
        except OSError:
            return None

    def read_asks(self) -> Asks:
        if self._is_local:
            return asks.decode(os.pread(self._ask, asks.FILE_BYTES, 0))
        if self._relay is not None:
            with contextlib.suppress(OSError):  # The local disk may be full.
                return asks.relayed(self._relay, self._read_shared_asks)
        return self._read_shared_asks()

    def _read_shared_asks(self) -> Asks:
        return asks.decode(self._board.read(folders.ASK).data)

    def is_intact(self) -> bool:
        """Whether the files are still there. A person or a cleaner of ``/tmp`` may remove them."""
        has_ask = self._board.still_has(folders.ASK, self._ask)
        return has_ask and self._job.still_has(folders.ALIVE, self._alive)

    def post(self, note: Note) -> None:
        note = dataclasses.replace(
            note, holds_lock=self._holds_lock, is_lock_shared=self._is_lock_shared
        )
        self._job.write(folders.note_name(self.rank), notes.encode(note))

    def renew_lease(self) -> None:
        os.utime(self._alive)

    def tidy(self, seconds: float) -> None:
        """Go on with clearing away old jobs, for about that long."""
        deadline = time.monotonic() + seconds
        for _ in self._tidying:
            if time.monotonic() >= deadline:
                return

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._files.close()

    def withdraw(self) -> None:
        """Remove the note, and with the last note the job's folder."""
        with contextlib.suppress(OSError):
            os.unlink(folders.note_name(self.rank), dir_fd=self._job.descriptor)
            if not folders.ranks_with_notes(self._job):
                self._board.remove_folder(self.name)
        self.close()


def _keep_open(folder: Folder, name: str, files: contextlib.ExitStack) -> int:
    # ``Folder.opened`` would close the file when it is freed. In a forked child, the descriptor may
    # be another file's by then.
    descriptor = folder.open(name, to_write=True)
    files.callback(os.close, descriptor)
    return descriptor


class Poster:
    """Writes a note when one is asked for, when the job ends, and otherwise now and then."""

    def __init__(
        self, site: Site, observer: Callable[[], Observer], journal: Callable[[], str]
    ) -> None:
        """``observer`` and ``journal`` give the present observer, and the journal's folder."""
        self.site = site
        self._observer = observer
        self._journal = journal
        self._waker = System().waker()
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._keeps_note = True
        self._turned_at = time.monotonic()

        self._seat: _Seat | None = None
        self._has_had_seat = False
        self._due_at = 0.0
        """When the next note is written unasked, or a board that has failed is tried again."""
        self._posted: object = None
        """What tells whether there is news since the last note."""
        self._asks: Asks | None = None
        self._reader: StackReader | None = None
        self._stacks_asked_at = 0.0

    def start(self, at_each_tick: Callable[[], None] = lambda: None) -> None:
        # No thread can start once the interpreter is shutting down.
        with contextlib.suppress(RuntimeError):
            self._thread = System().start("status", lambda: self._run(at_each_tick))

    def wake(self) -> None:
        self._waker.wake()

    def stop(self, *, keeps_note: bool) -> None:
        """Have the thread write a last note, or else remove the note, and then end."""
        self._keeps_note = keeps_note
        self._is_stopping = True
        self.wake()

    def join(self) -> None:
        """Wait until the thread has ended, but only briefly if it has been hanging for a while.

        A rank whose last note is missing would seem to have been killed.
        """
        if self._thread is not None:
            seconds_left = self._turned_at + timing.LAST_STEP_WAIT - time.monotonic()
            self._thread.join(max(timing.FLUSH_WAIT, seconds_left))

    def _run(self, at_each_tick: Callable[[], None]) -> None:
        while not self._is_stopping:
            self._turned_at = time.monotonic()
            self._attempt(at_each_tick)
            self._attempt(self._serve)
            self._waker.wait(timing.TICK)
        if self._keeps_note:
            self._due_at = 0.0
            self._attempt(self._serve)
            self._attempt(self._finish_tidying)
        elif self._seat is not None:
            self._seat.withdraw()

    def _finish_tidying(self) -> None:
        """Short jobs, such as tests, would otherwise only ever add to the board."""
        if self._seat is not None:
            self._seat.tidy(timing.TICK)

    def _attempt(self, step: Callable[[], None]) -> None:
        """The job does not need its status, so no error of this thread's concerns it."""
        try:
            step()
        except Exception:
            log.debug("collsafe: no status was written in %s", self.site.parent, exc_info=True)
            now = time.monotonic()
            if now >= self._due_at:
                self._due_at = now + timing.STATUS_INTERVAL
            if self._seat is not None and not self._seat.is_intact():
                self._leave_seat()

    def _serve(self) -> None:
        observer = self._observer()
        source = observer.source
        now = time.monotonic()
        is_due = now >= self._due_at

        name = folders.job_folder_name(source.name)
        if self._seat is not None and (self._seat.name, self._seat.rank) != (name, source.rank):
            self._seat.withdraw()
            self._seat = None
            is_due = True
        if self._seat is not None and is_due and not self._seat.is_intact():
            self._leave_seat()
        if self._seat is None and is_due:
            self._seat = self._take_seat(name, source.rank)
        seat = self._seat
        if seat is None:
            return

        self._hear(seat.read_asks(), now)
        stacks = self._stacks(now)
        news = (self._asks, stacks, source.verdict is None, source.replacement)
        if news == self._posted and not is_due:
            seat.tidy(timing.POLL)
            return
        self._posted = news
        if is_due:
            # A young job writes more often, so that one which is killed early has told something.
            age = max(timing.FIRST_CALL, now - source.began_at)
            self._due_at = now + min(age, timing.STATUS_INTERVAL)
            seat.renew_lease()
        note = observer.note()
        seat.post(
            dataclasses.replace(note, asks=self._asks or (), stacks=stacks, journal=self._journal())
        )

    def _take_seat(self, name: str, rank: int) -> _Seat:
        # A journal's folder that someone has removed is not brought back for the status alone.
        if not self._has_had_seat:
            os.makedirs(self.site.parent, exist_ok=True)
        seat = _Seat(self.site, name, rank)
        self._has_had_seat = True
        return seat

    def _leave_seat(self) -> None:
        assert self._seat is not None
        self._seat.close()
        self._seat = None

    def _hear(self, heard: Asks, now: float) -> None:
        """Take note of the asks, and start to read the stacks if a new one wants them."""
        # The asks that are there at the start are those of earlier jobs.
        new_asks = set() if self._asks is None else set(heard) - set(self._asks)
        self._asks = heard
        if not any(map(asks.wants_stacks, new_asks)):
            return
        self._stacks_asked_at = now
        if self._reader is None or not self._reader.thread.is_alive():
            self._reader = StackReader()
            self._reader.thread.start()
            self._reader.thread.join(timing.TICK)

    def _stacks(self, now: float) -> tuple[Stack, ...]:
        """The stacks, for as long as the command that wants them may still be reading."""
        if self._reader is None or now - self._stacks_asked_at > timing.STATUS_PATIENCE:
            return ()
        return self._reader.result or ()
