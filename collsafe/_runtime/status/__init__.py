"""The rank's side of ``collsafe status``: say on request what this process is doing.

Each rank keeps a *note* about itself in a file, on a *board* in ``/tmp`` and on another in the
journal's folder. The command leaves an *ask* on a board, and each rank then writes its note anew.
Only files are used, so the command needs no port, no torch and no rank that is able to pass a
question on.

``source`` is what a back end gives, ``observer`` makes a note from that, and ``poster`` is the
thread that writes it. ``notes``, ``asks``, ``folders`` and ``mounts`` are shared with the command.
"""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading

from collsafe import _settings
from collsafe._runtime import ending, journal, patches, succession
from collsafe._runtime.job import Job
from collsafe._runtime.status import folders
from collsafe._runtime.status.observer import Observer
from collsafe._runtime.status.poster import Poster
from collsafe._runtime.status.source import Source as Source

__protected__ = True


class _Status:
    """The posters of one process. Each board has its own, so one that hangs spares the other."""

    def __init__(self, source: Source) -> None:
        self._observer = Observer(source, lambda: _single_job)
        self._journal_setting = ""
        self._shared: Poster | None = None
        self._is_closed = False
        self._lock = threading.RLock()
        """Guards the start and the end of the shared poster."""
        self._local = self._poster(folders.local_site())
        self._follow_journal()
        self._local.start(self._tick)

    @property
    def source(self) -> Source:
        return self._observer.source

    def _poster(self, site: folders.Site) -> Poster:
        return Poster(site, lambda: self._observer, self._journal)

    def _posters(self) -> list[Poster]:
        return [poster for poster in (self._local, self._shared) if poster is not None]

    def _journal(self) -> str:
        shared = self._shared
        return shared.site.parent if shared else ""

    def _tick(self) -> None:
        self._observer.tick()
        self._follow_journal()

    def _follow_journal(self) -> None:
        """Keep a note in the journal's folder. A program may name another at any time."""
        setting = _settings.latest.journal
        with self._lock:
            if setting == self._journal_setting or self._is_closed:
                return
            self._journal_setting = setting
            if self._shared is not None:
                self._shared.stop(keeps_note=False)
                self._shared = None
            if setting:
                try:
                    folder = os.path.abspath(os.path.expanduser(setting))
                except OSError:
                    return  # The working directory is gone.
                self._shared = self._poster(folders.journal_site(folder))
                self._shared.start()

    def change_source(self, source: Source) -> None:
        self._observer = Observer(source, lambda: _single_job)
        for poster in self._posters():
            poster.wake()

    def stop(self, *, keeps_notes: bool) -> None:
        with self._lock:
            self._is_closed = True
        for poster in self._posters():
            poster.stop(keeps_note=keeps_notes)

    def exit(self, error: BaseException | None, is_forced: bool) -> None:
        """Write the last notes, and wait briefly for that."""
        if self._is_closed:
            return
        self._follow_journal()
        self._observer.exit(error, is_forced)
        self.stop(keeps_notes=True)
        for poster in self._posters():
            poster.join()


_status: _Status | None = None
_starting = threading.RLock()
_single_job: Job | None = None
"""The job of the blocks that span only this process."""
_is_fork_of_rank = False


def join(source: Source) -> None:
    """From now on, answer as this rank of this job."""
    global _status
    if sys.platform == "win32" or succession.is_hidden:
        return
    with _starting:
        if _status is not None:
            _status.change_source(source)
            return
        _status = _Status(source)
    _hook_process()
    _hook_child(os.getpid())
    patches.on_removal(patches.Patch.PROCESS_HOOKS, "the status", _withdraw)


def join_alone(job: Job | None = None) -> None:
    """Answer as a job of one process, unless this is a rank or a rank's helper.

    ``job`` is that of the blocks which span only this process. They count as progress in any case.
    """
    global _single_job
    _single_job = job or _single_job
    if _status is not None or _is_fork_of_rank or _is_pool_worker():
        return
    with _starting:
        if _status is None:
            join(Source(journal.run().job, rank=0, size=1))


def leave(source: Source) -> None:
    """Stop answering as ``source``, and leave no note, unless another has replaced it."""
    if _status is not None and _status.source is source:
        _withdraw()


def _is_pool_worker() -> bool:
    """Whether this is a worker of a loader or of a pool."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and bool(multiprocessing.current_process().daemon)


def _withdraw() -> None:
    global _status
    status, _status = _status, None
    if status is not None:
        status.stop(keeps_notes=False)


def _at_exit(is_forced: bool = False) -> None:
    """``is_forced`` says that collsafe is ending a process which has not ended by itself."""
    # At a prompt, the last error is not what has ended the program.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    # A child of ``multiprocessing`` is still handling its error.
    error = error or sys.exc_info()[1]
    if _status is not None:
        _status.exit(error if isinstance(error, Exception | KeyboardInterrupt) else None, is_forced)


@functools.cache
def _hook_process() -> None:
    """The cache makes this happen only once. A forked child inherits these hooks."""
    atexit.register(_at_exit)
    # This step comes first, since MPI's does not return.
    ending.before_exit.insert(0, functools.partial(_at_exit, is_forced=True))
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _hook_child(pid: int) -> None:
    """A child of ``multiprocessing`` may exit without running the hooks of ``atexit``."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, exitpriority=-1)


def _after_fork() -> None:
    """A forked child has none of the threads, and must not speak for its parent."""
    global _status, _starting, _single_job, _is_fork_of_rank
    _is_fork_of_rank = _is_fork_of_rank or _status is not None
    _status = None
    _single_job = None
    _starting = threading.RLock()
