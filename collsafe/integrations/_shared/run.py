"""One call of a trainer's loop: its outer block, its rescue, and the signals that stop it."""

from __future__ import annotations

import contextlib
import secrets
import signal
from collections.abc import Iterator

from collsafe._protocol.causes import message_of
from collsafe._protocol.sums import Key
from collsafe._protocol.text import first_line, printable
from collsafe._recovery import staging
from collsafe._recovery.block import StepBlock
from collsafe._recovery.exchange import add_up, team_of
from collsafe._recovery.rescuer import Rescuer
from collsafe._recovery.saving import SaveStatus
from collsafe._runtime import journal, succession
from collsafe._runtime.signals import HeldSignals
from collsafe._settings import log
from collsafe.integrations._shared.options import Options

_STATUS_BEFORE_SIGNALS = 128
"""A shell reports this plus the signal's number for a process that a signal has ended."""


class Stopped(BaseException):
    """Leaves a trainer's loop after the checkpoint for a signal. All ranks raise it together."""


class Run:
    """What a trainer's guard needs for ``rescue=`` and ``stop_on=``."""

    def __init__(
        self, block: StepBlock, options: Options, rescuer: Rescuer | None, trains: bool = True
    ) -> None:
        """``block`` is the block around the whole loop, and ``rescuer`` belongs to that block."""
        self._block = block
        self._options = options
        self._rescuer = rescuer
        self._stop_on: tuple[signal.Signals, ...] = options.stop_on if trains else ()
        self._signals = HeldSignals()
        self.stop_signal: signal.Signals | None = None
        """The signal for which the ranks have agreed to stop."""
        self._stop_token = ""
        """Names the stop's saves. It is the same on all ranks, and unique to this run."""
        self._stop_saves = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Put this around the trainer's loop. It turns ``Stopped`` into ``SystemExit``."""
        status = None
        # The signals are held outside the block, since one that is passed on may end the process
        # while the block's rescue is saving.
        self._signals.hold(self._stop_on)
        try:
            with self._block:
                try:
                    yield
                except Stopped:  # Catch it inside the block, since a stop is no failure.
                    assert self.stop_signal is not None
                    status = _STATUS_BEFORE_SIGNALS + self.stop_signal
        finally:
            # Drop the signal, which has been acted on and must not hide an error of the save. It is
            # dropped only now, since the ranks may be sent theirs at different times.
            if self.stop_signal is not None:
                self._signals.received.clear()
            self._signals.release()
        if status is not None:
            raise SystemExit(status)

    # Stopping

    @property
    def exits_on_stop(self) -> bool:
        return self._options.on_stop == "exit"

    def check_signals(self, target: object, step: int) -> None:
        """Set ``stop_signal`` if any rank has had one. All ranks must ask, after the same step."""
        if not self._stop_on or self.stop_signal is not None:
            return
        # The sum of the random numbers gives the ranks a name to share.
        own: dict[Key, float] = {
            int(number): secrets.randbits(32) for number in self._signals.received
        }
        if succession.replacement is not None:
            own = {}  # A newcomer may be repeating an exchange on which its peers have acted.
        team = team_of(target)
        received = add_up(team, "stop_on", lambda: own, self._options.seconds, is_rare=True)
        if not received:
            return

        number = min(map(int, received))
        self.stop_signal = signal.Signals(number)
        self._stop_token = f"{received[number].total:.0f}"
        name = self.stop_signal.name
        message = f"{name} has come, so all ranks write a checkpoint and stop after step {step}"
        is_first = team.rank == team.ranks[0]
        if is_first:
            log.warning("collsafe: %s.", message)
        journal.stopping(name, message, is_writer=is_first)

    def save_for_stop(self, target: object, plan: staging.Plan) -> None:
        """Write a stop's checkpoint. Every rank calls it, and a failure on any raises on all."""
        team = team_of(target)
        self._stop_saves += 1
        name = f"{self._stop_token}-{self._stop_saves}"
        is_first = team.rank == team.ranks[0]
        try:
            saved = staging.save_together(plan, name, team, self._options.seconds)
        except Exception as trouble:
            if is_first:
                text = f"The stop's save failed: {first_line(message_of(trouble))}"
                journal.rescue(SaveStatus.FAILED.value, "", printable(text))
            raise
        if is_first:
            text = printable(f"All ranks {saved.description}.")
            if saved.is_new:
                log.warning("collsafe: %s", text)
            if saved.is_new or self._stop_saves == 1:
                journal.rescue(SaveStatus.SAVED.value, saved.path, text)

    # Rescuing

    def mark_checkpoint_place(self) -> None:
        """The trainer has come to where it would write a checkpoint. A rescue goes back to here."""
        if self._rescuer is not None:
            self._rescuer.end_step()

    @property
    def has_updated_since_mark(self) -> bool:
        """Whether an update has finished since ``mark_checkpoint_place``."""
        return self._rescuer is not None and self._rescuer.has_updated_in_this_step

    @property
    def rescues(self) -> bool:
        return self._rescuer is not None and self._rescuer.is_keeping

    @property
    def has_only_weights(self) -> bool:
        """During a rescue: whether a part of the optimizer's state was lost with another rank."""
        return self._rescuer is not None and self._rescuer.has_only_weights
