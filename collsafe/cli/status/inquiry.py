"""Ask the ranks on a board for new notes, and read those.

A file system may hang for ever. So an inquiry runs in threads that the command can leave behind,
and whatever it has read by then can be used.
"""

from __future__ import annotations

import contextlib
import enum
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from collsafe._protocol import timing, wire
from collsafe._runtime import processes
from collsafe._runtime.status import asks, folders, mounts, notes
from collsafe._runtime.status.folders import Folder, Pulse, Site
from collsafe._runtime.status.notes import Note, Process

_Item = TypeVar("_Item")

_UNLOCKED_JOBS_READ = 64
_PAST_NOTES_READ = 256
"""No further job that is surely over is read once there have been this many notes of such."""
_NOTES_FOR_A_THREAD = 64
_MAX_THREADS = 16


class Presence(enum.Enum):
    """What is known of a rank's process."""

    ANSWERS = "answers"
    SILENT = "silent"
    """It has not answered, and is not known to be gone."""
    STOPPED = "stopped"
    EXITING = "exiting"
    """It has written its last note, and is known to exist still."""
    EXITED = "exited"
    DEAD = "dead"
    """It is gone, and has not said that it was exiting."""


@dataclass(frozen=True)
class Reading:
    """A rank's note, as it was found."""

    note: Note
    presence: Presence
    age: float
    """Seconds since the note was written."""


@dataclass
class FoundJob:
    """The readings of one job, by rank. They are replaced as newer ones come."""

    name: str
    readings: dict[int, Reading] = field(default_factory=dict)


class Inquiry:
    """One question to this user's jobs at one site."""

    def __init__(self, site: Site, *, with_stacks: bool, only: str = "") -> None:
        """``only`` names the folder of the one job that is of interest."""
        self.site = site
        self.jobs: list[FoundJob] = []
        self.error: OSError | None = None
        self.has_foreign_notes = False
        """Whether another version of collsafe has written some note."""
        self.has_first_notes = threading.Event()
        self.is_over = threading.Event()
        self.with_stacks = with_stacks
        self.only = only
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as files:
                boards = [
                    files.enter_context(contextlib.closing(board)) for board in self.site.boards()
                ]
                self._read([_BoardReader(self, board, files) for board in boards])
        except OSError as error:
            self.error = error
        finally:
            self.has_first_notes.set()
            self.is_over.set()

    def _read(self, boards: Sequence[_BoardReader]) -> None:
        """Read until all have answered. A rank is silent only if it is read after the deadline."""
        seconds = timing.STATUS_STACKS_WAIT if self.with_stacks else timing.STATUS_WAIT
        deadline = time.monotonic() + seconds
        while True:
            is_last_round = time.monotonic() >= deadline
            unanswered = [board.read_round() for board in boards]
            self.has_first_notes.set()
            if is_last_round or not any(unanswered):
                return
            time.sleep(max(0.0, min(timing.JOIN_POLL, deadline - time.monotonic())))


class _BoardReader:
    """Puts the question on one board, and chooses the jobs to read."""

    def __init__(self, inquiry: Inquiry, board: Folder, files: contextlib.ExitStack) -> None:
        self._board = board
        self._ask = asks.new(with_stacks=inquiry.with_stacks)
        try:
            now = self._put_ask()
            self._can_ask = True
        except OSError:
            now = time.time()
            self._can_ask = False  # The folder is mounted read-only, or its disk is full.

        self._jobs: list[_JobReader] = []
        names = [inquiry.only] if inquiry.only else folders.job_folder_names(board)
        unlocked_jobs = past_notes = 0
        for pulse in folders.latest_first(folders.pulse_of(board, name) for name in names):
            is_past = not pulse.may_be_alive(now)
            if is_past and past_notes >= _PAST_NOTES_READ:
                continue
            if not pulse.is_locked and unlocked_jobs >= _UNLOCKED_JOBS_READ:
                continue
            with contextlib.suppress(FileNotFoundError):  # It has just been cleared away.
                folder = files.enter_context(contextlib.closing(Folder(pulse.name, board)))
                job = _JobReader(inquiry, folder, pulse, self._ask if self._can_ask else None, now)
                self._jobs.append(job)
                unlocked_jobs += not pulse.is_locked
                past_notes += len(job.unanswered) if is_past else 0

    def _put_ask(self) -> float:
        """Add the ask to the file unless it is there. Returns the time by the file's clock."""
        try:
            earlier = asks.decode(self._board.read(folders.ASK).data)
        except FileNotFoundError:
            earlier = ()
        if self._ask not in earlier:
            self._board.write(folders.ASK, asks.encode((*earlier, self._ask)))
        return self._board.read(folders.ASK).modified_at

    def read_round(self) -> bool:
        """Read the notes of the ranks that may yet answer. Returns whether any are left."""
        if self._can_ask:
            self._put_ask()  # Another command may have overwritten it.
        for job in self._jobs:
            if job.unanswered:
                job.read_round()
        return self._can_ask and any(job.unanswered for job in self._jobs)


class _JobReader:
    """Reads one job's notes, and finds out what has become of the ranks that do not answer."""

    def __init__(
        self, inquiry: Inquiry, folder: Folder, pulse: Pulse, ask: str | None, now: float
    ) -> None:
        """``now`` is the time of the ask, by the file system's clock."""
        self._inquiry = inquiry
        self._folder = folder
        self._pulse = pulse
        self._ask = ask
        self._now = now
        self._found = FoundJob(pulse.name)
        self._last_data: dict[int, bytes] = {}
        self.unanswered = set(folders.ranks_with_notes(folder))
        inquiry.jobs.append(self._found)

    def read_round(self) -> None:
        _in_parallel(self._read_rank, sorted(self.unanswered))

    def _read_rank(self, rank: int) -> None:
        try:
            content = self._folder.read(folders.note_name(rank))
            if content.data == self._last_data.get(rank):
                return
            note = notes.decode(content.data)
        except FileNotFoundError:  # The rank has gone on to another job.
            self._found.readings.pop(rank, None)
            self.unanswered.discard(rank)
            return
        except wire.MalformedRecord:
            self._inquiry.has_foreign_notes = True
            self.unanswered.discard(rank)
            return
        except (notes.Torn, OSError):
            if not self._pulse.may_be_alive(self._now):
                self.unanswered.discard(rank)
            return

        self._last_data[rank] = content.data
        age = max(0.0, self._now - content.modified_at)
        presence = self._presence(note, age)
        self._found.readings[rank] = Reading(note, presence, age)
        if not self._may_say_more(note, presence):
            self.unanswered.discard(rank)

    def _may_say_more(self, note: Note, presence: Presence) -> bool:
        if presence is Presence.ANSWERS:
            return self._inquiry.with_stacks and not note.stacks
        if presence is Presence.DEAD and note.process.machine != processes.machine():
            # Only its lock says so. An answer would be better evidence.
            return self._pulse.may_be_alive(self._now)
        return presence is Presence.SILENT

    def _presence(self, note: Note, age: float) -> Presence:
        if note.has_exited:
            return Presence.EXITING if self._surely_exists(note) else Presence.EXITED
        if self._ask in note.asks:
            return Presence.ANSWERS

        process = note.process
        if _can_be_seen(process):
            if processes.is_gone(process.pid, process.start_time):
                return Presence.DEAD
            if processes.is_stopped(process.pid):
                return Presence.STOPPED
        elif not self._is_alive_elsewhere(note, age):
            return Presence.DEAD

        is_recent = age <= timing.STATUS_INTERVAL + timing.STATUS_WAIT
        return Presence.ANSWERS if self._ask is None and is_recent else Presence.SILENT

    def _surely_exists(self, note: Note) -> bool:
        process = note.process
        if _can_be_seen(process):
            return processes.start_time(process.pid) == process.start_time
        with contextlib.suppress(OSError), self._folder.opened(folders.ALIVE) as alive:
            return bool(folders.is_locked(alive, note.rank))
        return False

    def _is_alive_elsewhere(self, note: Note, age: float) -> bool:
        """Whether a process that cannot be seen from here may still exist."""
        with contextlib.suppress(OSError), self._folder.opened(folders.ALIVE) as alive:
            is_locked = folders.is_locked(alive, note.rank)
            if is_locked:
                return True
            is_same_kernel = processes.is_same_kernel(note.process.machine)
            is_seen_here = is_same_kernel or (note.is_lock_shared and mounts.shares_locks(alive))
            if is_locked is not None and note.holds_lock and is_seen_here:
                return False
        return age < timing.STATUS_LEASE


def _can_be_seen(process: Process) -> bool:
    """Whether this host's ``/proc`` tells of the process."""
    return bool(process.start_time and process.machine) and process.machine == processes.machine()


def _in_parallel(call: Callable[[_Item], None], items: Sequence[_Item]) -> None:
    """Call a function for each item. On a network, most of that time is spent waiting."""

    def call_for(share: Iterable[_Item]) -> None:
        for item in share:
            call(item)

    count = min(_MAX_THREADS, 1 + len(items) // _NOTES_FOR_A_THREAD)
    helpers = [
        threading.Thread(target=call_for, args=[items[first::count]], daemon=True)
        for first in range(1, count)
    ]
    for helper in helpers:
        helper.start()
    call_for(items[::count])
    for helper in helpers:
        helper.join()


class NoAnswer(Exception):
    """The notes could not be read. The message says why."""


@dataclass(frozen=True)
class Findings:
    """All that the inquiries of one command have found."""

    jobs: list[FoundJob]
    has_foreign_notes: bool


def inquire(journal: str | None, *, with_stacks: bool) -> Findings:
    """Ask the jobs that keep a journal in that folder, or else this user's jobs on this host.

    Raises:
        NoAnswer: The folder cannot be read, or does not respond.
    """
    began_at = time.monotonic()

    def wait(event: threading.Event, seconds: float) -> bool:
        return event.wait(max(0.0, began_at + seconds - time.monotonic()))

    site = folders.local_site() if journal is None else folders.journal_site(journal)
    first = Inquiry(site, with_stacks=with_stacks)
    others = []
    if journal is None and wait(first.has_first_notes, timing.STATUS_PATIENCE):
        others = [
            Inquiry(folders.journal_site(folder), with_stacks=with_stacks, only=name)
            for name, folder in _journals_with_more_ranks(first.jobs).items()
        ]

    if not wait(first.is_over, timing.STATUS_PATIENCE):
        raise NoAnswer(
            f"{site.parent} does not respond, and its file system may hang. On a host of the job, "
            "collsafe status without a folder does not need it."
        )
    if first.error is not None:
        raise NoAnswer(f"{site.parent}: {os.strerror(first.error.errno or 0)}")
    for other in others:
        seconds = timing.STATUS_STACKS_WAIT if with_stacks else timing.STATUS_WAIT
        wait(other.is_over, seconds + timing.STATUS_WAIT / 2)

    found = [job for inquiry in (first, *others) for job in inquiry.jobs[:]]
    return Findings(_merge(found), first.has_foreign_notes)


def _journals_with_more_ranks(local_jobs: Iterable[FoundJob]) -> dict[str, str]:
    """The journal's folder of each living job that also has ranks on other hosts, by its name."""
    journals = {}
    for job in list(local_jobs):
        readings = list(job.readings.values())
        for reading in readings:
            is_over = reading.presence in (Presence.EXITED, Presence.DEAD)
            if reading.note.journal and reading.note.size > len(readings) and not is_over:
                journals[job.name] = reading.note.journal
    return journals


def _merge(found: Iterable[FoundJob]) -> list[FoundJob]:
    """Join the parts of a job that are on several boards. A rank's first reading counts."""
    jobs: dict[str, FoundJob] = {}
    for part in found:
        job = jobs.setdefault(part.name, FoundJob(part.name))
        job.readings = part.readings.copy() | job.readings
    return [job for job in jobs.values() if job.readings]
