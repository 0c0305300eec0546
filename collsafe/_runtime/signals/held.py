"""Hold signals back while a loop runs, so that all ranks act on them between the same two steps."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable, Iterator
from types import FrameType

from collsafe._runtime import launchers
from collsafe._runtime.signals import handlers, loaders

__protected__ = True

_UNCATCHABLE = ("SIGKILL", "SIGSTOP")
"""By name, since not every platform has them."""


def checked(stop_on: int | Iterable[int]) -> tuple[signal.Signals, ...]:
    """The signals that a user's ``stop_on`` names, each once.

    Raises:
        ValueError: One of them is no signal, cannot be caught, or would kill the launcher.
    """
    if isinstance(stop_on, Iterable) and not isinstance(stop_on, str):
        numbers = list(stop_on)
    else:
        numbers = [stop_on]

    catchable = {number for number in signal.Signals if number.name not in _UNCATCHABLE}
    for number in numbers:
        is_integer = isinstance(number, int) and not isinstance(number, bool)
        if not is_integer or number not in catchable:
            raise ValueError(
                f"stop_on takes signals that can be caught, not {number!r}. "
                "For example: (signal.SIGTERM,)"
            )
        _refuse_if_fatal_to_launcher(signal.Signals(number).name)
    return tuple(dict.fromkeys(signal.Signals(number) for number in numbers))


def _refuse_if_fatal_to_launcher(name: str) -> None:
    if launchers.is_fatal_to_torchrun(name):
        raise ValueError(
            f"stop_on cannot wait for {name}: it may reach torchrun too, which dies of it "
            f"before the ranks can save. Start torchrun with --signals-to-handle SIGTERM,SIGINT,"
            f"SIGHUP,SIGQUIT,{name}, or have Slurm warn with SIGTERM: #SBATCH --signal=TERM@120"
        )


class HeldSignals:
    """The signals of one loop. Between ``hold`` and ``release`` they are only noted.

    This class can also hold back torch's error about a loader's dead worker: see ``fetching``.
    """

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        """The signals noted so far.

        The loop removes those that it acts on. ``release`` gives the rest to their handlers.
        """
        self._pid = os.getpid()
        self._replacements: dict[signal.Signals, handlers.Replacement] = {}
        self._shields: list[loaders.WorkerShield] = []
        self._is_fetching = False
        self._check_workers: handlers.Callback | None = None
        """torch's handler of SIGCHLD, once that has been replaced."""
        self._worker_error: Exception | None = None
        """What that handler raised between two fetches."""

    def hold(self, numbers: Iterable[signal.Signals]) -> None:
        """Begin to note these signals, unless they are held already."""
        for number in numbers:
            if number in self._replacements:
                continue
            if not handlers.in_main_thread():
                raise ValueError(
                    "stop_on works only in the main thread, which is where Python handles signals."
                )
            self._replacements[number] = handlers.replace(number, self._on_signal)
            self._shields.append(loaders.WorkerShield([number]))

    def release(self) -> None:
        """Put the earlier handlers back, and give them each signal that is still held."""
        if not handlers.in_main_thread():
            return
        while self._shields:
            self._shields.pop().remove()
        for replacement in self._replacements.values():
            replacement.undo()
        self._replacements = {}
        while self.received:
            signal.raise_signal(self.received.pop(0))

    def drop_warnings(self) -> None:
        """Forget each signal that would kill the process at once, since the job is ending anyway.

        Passed on, it would cut off the job's error and its rescue. SIGTERM is kept, since it is the
        launcher's order to end, and ``sigterm`` puts it off for a rescue.
        """
        for number, replacement in self._replacements.items():
            if number != signal.SIGTERM and replacement.earlier == signal.SIG_DFL:
                while number in self.received:
                    self.received.remove(number)

    def is_signals_doing(self, error: BaseException) -> bool:
        """Whether the error is the death of a worker that a held signal has reached too."""
        return bool(self.received) and loaders.is_death_of_worker(error)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.received.append(signal.Signals(number))
        if os.getpid() != self._pid:
            self.release()  # A forked child has no loop to stop.

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Mark the fetch of a batch, as the one place where a worker's death may raise.

        torch raises that error from a signal handler, and so on any line. If it comes between two
        fetches, it is kept until the next one.
        """
        self._is_fetching = True
        try:
            error = self._worker_error
            self._worker_error = None
            if error is not None:
                raise error
            yield
        finally:
            self._is_fetching = False

        # torch installs its handler when it first starts workers, which this fetch may have done.
        if hasattr(signal, "SIGCHLD") and signal.SIGCHLD not in self._replacements:
            self._take_over_sigchld()

    def _take_over_sigchld(self) -> None:
        if not handlers.in_main_thread():
            return
        check_workers = loaders.death_handler()
        if check_workers is not None:
            self._check_workers = check_workers
            self._replacements[signal.SIGCHLD] = handlers.replace(signal.SIGCHLD, self._on_sigchld)

    def _on_sigchld(self, number: int, frame: FrameType | None) -> None:
        assert self._check_workers is not None
        try:
            self._check_workers(number, frame)
        except RuntimeError as error:
            if self._is_fetching:
                raise
            self._worker_error = error
