"""One run of a trainer whose ranks can be replaced. It leaves the marks, and takes over at one."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from collsafe._course import comparison, handover
from collsafe._course.tallies import Tallies
from collsafe._protocol.messages import Verdict
from collsafe._recovery import rechecks, skips
from collsafe._recovery.exchange import add_up, team_of
from collsafe._respawn import joining, meeting, notices
from collsafe._respawn import member as members_home
from collsafe._respawn.frozen import Frozen
from collsafe._respawn.link import Link
from collsafe._respawn.member import GivenUp, Member, Mode
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._step.restore.generators import SavedGenerators
from collsafe._step.tracking.observer import LoopObserver
from collsafe._step.tracking.tracker import tracker
from collsafe._torch.device import transfers
from collsafe.integrations._shared.options import Options
from collsafe.integrations._shared.wrapping import Wrapping, do_nothing, wrapped
from collsafe.integrations._transformers.respawn import limits
from collsafe.integrations._transformers.respawn.progress import GuardsMemory, Progress, Stage
from collsafe.integrations._transformers.respawn.reading import Reading, Trail

_IN_MEMORY = "a mark"
"""Stands for a checkpoint, without which Trainer does not begin in the midst of an epoch."""
_OTHER_BATCHES = "its loader gives other batches than the lost rank's did. Seed the data"
_DRAWN = "the random numbers that its optimizer drew in the interrupted update are lost"
_BY_HAND = (
    "the run changes weights by hand, so that what this rank has reported or saved in the "
    "interrupted step may be of other weights. They have been copied anew"
)


class Guard(GuardsMemory, Protocol):
    """What the cover needs of the trainer's guard."""

    options: Options

    def mark_checkpoint_place(self) -> None:
        """A rescue is to go back to here."""

    def update_switched_on(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the optimizer and the scheduler have no wrappers, even in a skipped step."""


@dataclass
class Mark:
    """A point at which a newcomer can take over."""

    trail: Trail
    stage: Stage
    began_at: float
    """When the training began, by the wall clock. Trainer reports its speed from that."""
    gradient_norm: Frozen | None = None
    """None unless the mark is an update. The stage is then that of just before the update."""

    @property
    def is_update(self) -> bool:
        return self.gradient_norm is not None


def cover_for(trainer: Any, guard: Guard, trial: object) -> Cover | None:
    """None without ``--respawn``, or where that cannot help. The log then says why."""
    member = members_home.member
    if member is None or member.pid != os.getpid():
        return None
    if member.is_setting_up:
        limit = limits.before_set_up(trainer, trial)
        if not limit:
            return Cover(trainer, guard, member)
        member.close("")
    elif member.contact is not None:
        limit = limits.LATER_RUN
    else:
        return None  # The log has given a reason already.
    if trainer.args.process_index == 0:
        notices.cannot_help(limit)
    return None


class Cover(LoopObserver):
    """It is also the ``Trainee`` of the meetings. Each wrapper takes its method as ``plain``."""

    def __init__(self, trainer: Any, guard: Guard, member: Member) -> None:
        self._trainer = trainer
        self._guard = guard
        self._member = member
        self._team = team_of(trainer.accelerator)
        self._reading = Reading(trainer, member)
        self._progress: Progress
        """It is made once Trainer has set everything up."""
        self.holders: tuple[int, ...] = ()
        self.has_model = not member.life.is_newcomer
        self._votes = False
        """Whether the ranks vote on marks. One that can leave no more of them must still vote."""
        self._mark: Mark | None = None
        """The latest that was confirmed."""
        self._began_at = 0.0

        # The present step
        self._is_in_epoch = False
        self._must_go_back = False
        """Whether Trainer's loop is being entered again, at the latest mark."""
        self._resumes_at: int | None = None
        """The position at which it was last entered again, in this epoch."""
        self._gradient_norm: object = None
        self._is_update_due = False
        self._has_stepped = False
        self._generators_at_update = SavedGenerators(ignore=())
        self._after_update: Frozen | None = None
        self._until_first_step = contextlib.ExitStack()

        self._must_compare = False

        # In a newcomer
        self._is_behind = False
        """Whether it has met the others, and has yet to take over at its mark."""
        self._may_call_back = False
        self._run_up = contextlib.ExitStack()
        self._donor = -1
        self._has_same_batches = True
        self._arrival: notices.Arrival | None = None
        """It is set until its replicas have been compared."""

    @property
    def device(self) -> torch.device | None:
        job = self._member.job
        return None if job is None else job.process.find_device(self._progress.belongings.weights)

    @property
    def is_running_up(self) -> bool:
        return self._is_behind

    @property
    def _is_covering(self) -> bool:
        return self._votes and self._member.mode is not Mode.PLAIN

    # The run

    def wrappings(self) -> list[Wrapping]:
        trainer = self._trainer
        return [
            (trainer.callback_handler, "call_event", self._call_event),
            (trainer, "_run_epoch", self._run_epoch),
            (trainer, "get_resumed_dataloader", self._get_resumed_dataloader),
            (trainer, "get_eval_dataloader", self._reading.get_eval_dataloader),
            (trainer, "_load_rng_state", self._load_rng_state),
            (trainer, "_clip_grad_norm", self._unless_behind(None)),
            (trainer, "_get_grad_norm", self._get_grad_norm),
            (trainer, "_track_num_input_tokens", self._unless_behind(None)),
            (trainer, "floating_point_ops", self._unless_behind(0)),
            (trainer, "_evaluate", self._unless_behind({})),
            (trainer, "_finalize_training", self._finalize_training),
        ]

    def _unless_behind(self, result: object) -> Callable[..., Any]:
        def around(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return result if self._is_behind else plain(*args, **kwargs)

        return around

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Put this around the run's block."""
        member = self._member
        try:
            yield
        except Exception as error:
            if member.birth and (self._is_behind or not self.has_model):
                member.give_up_as_newcomer(f"it has raised {error!r} before it had caught up")
            raise
        finally:
            self._run_up.close()
            tracker.loop_observers = tuple(
                observer for observer in tracker.loop_observers if observer is not self
            )
            member.close("the training is over")

    def _call_event(self, plain: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(plain, event, *args, **kwargs)
        if event == "on_train_begin":
            return self._begin(call)
        if self._is_behind and event == "on_optimizer_step":
            self._take_over_at_update()
            return call()
        if self._is_behind:
            return call() if self._may_call_back else self._trainer.control
        if not self._votes:
            return call()

        if event == "on_epoch_begin":
            with self._reading.greeting():
                return call()
        if event == "on_pre_optimizer_step":
            self._trainer.control = call()
            self._before_update()
            return self._trainer.control
        if event == "on_optimizer_step":
            self._end_update()
        elif event == "on_epoch_end" and self._member.mode is Mode.STEP:
            self._stop_covering(limits.NO_UPDATE)
        return call()

    def _begin(self, tell_callbacks: Callable[[], Any]) -> Any:
        member = self._member
        trainer = self._trainer
        if not member.is_setting_up:
            return tell_callbacks()
        if member.life.is_newcomer:
            # A spare must not open a second run in a logger.
            joining.await_summons(member)
        trainer.control = tell_callbacks()

        limit = limits.after_set_up(trainer)
        try:
            self._progress = Progress(trainer, self._guard, tuple(self._guard.options.restore))
        except Exception as error:
            limit = limit or f"the trainer's state cannot be copied ({error!r})"
        else:
            belongings = self._progress.belongings
            self.holders, why_no_holders = belongings.holders(self._team.ranks)
            limit = limit or belongings.limit or why_no_holders
        self._votes = joining.begin(
            member, self._team, limit, lambda: meeting.take_part(member, self)
        )
        if self._votes:
            tracker.loop_observers = (*tracker.loop_observers, self)
        return trainer.control

    def _finalize_training(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_behind:
            self._member.give_up_as_newcomer("its training has ended before it had caught up")
        # A survivor that has loaded the best model has no longer the one that a newcomer needs.
        self.finish()
        call = inspect.signature(plain).bind(*args, **kwargs)
        if self._began_at and "start_time" in call.arguments:
            call.arguments["start_time"] = self._began_at
        return plain(*call.args, **call.kwargs)

    def finish(self) -> None:
        """All ranks call it, at a place from which no rank is going to be replaced."""
        if not self._votes:
            return
        self._vote("the end of the training")
        self._votes = False
        self._member.close("the training is over")
        self._compare()

    def _stop_covering(self, reason: str) -> None:
        if self._is_covering and self._member.close(reason):
            notices.cannot_help(reason)

    def _vote(self, name: str) -> None:
        add_up(self._team, name, dict, self._guard.options.seconds, is_rare=True)

    # An epoch

    def _run_epoch(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._votes:
            return plain(*args, **kwargs)
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        if self._is_behind:
            if not self._repeat_start(given["epoch"], given["train_dataloader"]):
                return None
        else:
            self._begin_epoch(given)
        self._began_at = self._began_at or given["start_time"]
        given["start_time"] = self._began_at

        self._is_in_epoch = True
        try:
            while not self._runs_through(plain, given):
                self._go_back()
                given["train_dataloader"] = ()  # The iterator of the first entry has been kept.
        finally:
            self._is_in_epoch = False
            self._resumes_at = None
            self._reading.end_epoch()
        return None

    def _begin_epoch(self, given: dict[str, Any]) -> None:
        checkpoint = given["resume_from_checkpoint"]
        skipped = 0
        if checkpoint is not None and given["epoch"] == given["epochs_trained"]:
            skipped = given["steps_trained_in_current_epoch"]
        self._reading.begin_epoch(given["epoch"], given["train_dataloader"], skipped, checkpoint)

    def _runs_through(self, run_epoch: Callable[..., Any], given: dict[str, Any]) -> bool:
        """Returns False if a step was given up, since a rank is lost."""
        member = self._member
        if self._must_go_back or self._is_behind:
            given = given | self._resume_at_mark(given["epoch"])
        try:
            run_epoch(**given)
        except (Exception, Unwind) as error:
            if member.mode is Mode.STEP and member.is_loss(error):
                return False
            raise
        finally:
            self._until_first_step.close()
            if member.mode is Mode.STEP:
                member.end_step()
        return True

    def _resume_at_mark(self, epoch: int) -> dict[str, Any]:
        """The arguments that make Trainer begin with the step of the latest mark."""
        assert self._mark is not None
        self._resumes_at = self._mark.trail.position
        args = self._trainer.args
        self._until_first_step.callback(setattr, args, "ignore_data_skip", args.ignore_data_skip)
        args.ignore_data_skip = False
        return {
            "resume_from_checkpoint": _IN_MEMORY if self._resumes_at else None,
            "epochs_trained": epoch,
            "steps_trained_in_current_epoch": self._resumes_at,
        }

    def _get_resumed_dataloader(self, plain: Callable[..., Any], loader: Any, count: int) -> Any:
        if self._resumes_at is None:
            return plain(loader, count)
        skipped = self._reading.start.skipped
        return plain(loader, skipped) if self._is_behind and skipped else loader

    def _load_rng_state(self, plain: Callable[..., Any], checkpoint: str | None) -> None:
        if self._resumes_at is None:
            plain(checkpoint)
            if self._is_in_epoch:
                self._reading.note_loaded_random_state()
        elif self._resumes_at == self._reading.start.skipped and not self._is_behind:
            plain(self._reading.start.resumed_from)  # It is the first step after a real resume.

    # A step, up to its update

    def begin_step(
        self,
        begin_window: Callable[..., Any],
        fetch: Callable[..., Any],
        iterator: Iterator[Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Stands for the guard's ``begin_window(fetch, iterator, ...)``, and returns the same."""
        member = self._member
        reading = self._reading
        self._until_first_step.close()
        if self._votes and not self._is_in_epoch:
            self._stop_covering(limits.OWN_LOOP)
        if not (self._votes and self._is_in_epoch):
            return begin_window(fetch, iterator, *args, **kwargs)

        if self._is_behind:
            assert self._mark is not None
            self._has_same_batches = reading.read_up(iterator)
            if self._mark.is_update:
                return self._begin_run_up(begin_window)
            self._take_over()
        elif self._must_go_back:
            self._must_go_back = False
        else:
            reading.begin_step(iterator)
            if reading.trail.has_run_out:
                # Trainer goes on asking for the steps that a loader with no length did not have.
                return begin_window(fetch, iterator, *args, **kwargs)
            self._mark_step()

        self._has_stepped = False
        self._is_update_due = False
        member.begin_step(is_rehearsal=False)
        batches, items_in_window = begin_window(fetch, reading.batches(), *args, **kwargs)
        reading.note_size(len(batches))
        if reading.talks_in_each_fetch:
            self._stop_covering(limits.TALKING_LOADER)
        if not batches:
            member.end_step()
        return batches, items_in_window

    def _mark_step(self) -> None:
        member = self._member
        if member.is_closed and self._is_covering and not member.is_unsettled:
            member.close("")
        if self._reading.trail.position % self._trainer.args.gradient_accumulation_steps:
            self._stop_covering(limits.OWN_LOOP)
        self._offer(gradient_norm=None)
        self._vote("the start of a step")
        self._compare()

    def _offer(self, gradient_norm: Frozen | None) -> None:
        member = self._member
        if not self._is_covering:
            return
        belongings = self._progress.belongings
        # A vote proves only that the host has come this far. The device may yet wait for the peer
        # that is about to be lost, and would then compute on garbage.
        if belongings.device is not None:
            transfers.await_stream(belongings.device)

        def confirm() -> None:
            self._mark = mark
            member.catch_up_seconds = mark.trail.seconds
            if mark.is_update and not self._must_compare:
                member.settle()

        try:
            stage = self._progress.take()
            mark = Mark(self._reading.trail, stage, self._began_at, gradient_norm)
            member.offer(mark, confirm, skips_vote=True)
        except Exception as error:
            if member.is_paused:
                raise
            self._stop_covering(f"the trainer's state cannot be copied ({error!r})")

    def note_failure(self) -> None:
        """A micro-batch has been put back, which may have changed DDP's buckets."""
        if self._votes:
            for adapter in self._progress.belongings.adapters:
                adapter.forget_place()

    def _go_back(self) -> None:
        """Meet the newcomer, and return to the start of the step that was given up."""
        member = self._member
        assert self._mark is not None
        member.withdraw_offer()
        tracker.thread.optimizer_steps.clear()  # One that its vote has left has no end.
        if not member.replace():
            raise member.stop()
        self._put(self._mark)
        self._guard.mark_checkpoint_place()
        self._must_go_back = True

    def _put(self, mark: Mark) -> None:
        # Each rank has its own record of DDP's buckets, and so needs no broadcast.
        with self._member.in_mode(Mode.ALONE):
            self._progress.put(mark.stage)

    # The update

    def _get_grad_norm(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_behind:
            assert self._mark is not None and self._mark.gradient_norm is not None
            return self._mark.gradient_norm.thaw()
        self._gradient_norm = plain(*args, **kwargs)
        return self._gradient_norm

    def _before_update(self) -> None:
        self._is_update_due = True
        self._after_update = None
        self._generators_at_update = SavedGenerators(ignore=())
        # A newcomer could not repeat what DDP has put off until its next forward pass.
        for adapter in self._progress.belongings.adapters:
            adapter.settle()
        with self._guard.update_switched_on():
            self._offer(Frozen(self._gradient_norm, is_own=True))

    def before_update(self, updater: object) -> None:
        optimizers = self._progress.belongings.optimizers
        if not self._is_update_due or all(updater is not known for known in optimizers):
            self._stop_covering(limits.OTHER_UPDATE)
        self._has_stepped |= self._is_update_due

    def _end_update(self) -> None:
        self._is_update_due = False
        if self._is_covering:
            has_drawn = self._generators_at_update.have_changed()
            after = [self._progress.after_update(), self._has_stepped, has_drawn]
            self._after_update = Frozen(after, is_own=True)
        if not self._has_stepped:
            self._vote("a step without an update")  # It was skipped, or the scaler has dropped it.
        elif self._member.mode is Mode.STEP:
            self._stop_covering(limits.NO_VOTE)

    # After it

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Put this around an evaluation. A newcomer would not know that rechecks are due in it."""
        return rechecks.put_off() if self._votes else contextlib.nullcontext()

    def before_save(self, checkpoint: Path) -> None:
        """A predecessor may have died as it deleted an older checkpoint, which so became newest."""
        is_repeat = self._arrival is not None and self._trainer.args.should_save
        if not (is_repeat and checkpoint.is_dir()):
            return
        times = [file.stat().st_mtime for file in checkpoint.iterdir()]
        for other in checkpoint.parent.glob("checkpoint-*"):
            if times and other != checkpoint and other.stat().st_mtime > min(times):
                os.utime(other, (0, 0))

    def _compare(self) -> None:
        member = self._member
        if not self._must_compare:
            return
        birth = 0 if self._arrival is None else member.birth

        def before_copy() -> None:
            member.spoil("another rank was lost while the model was being copied")

        belongings = self._progress.belongings
        try:
            with member.aside():
                was_apart = comparison.compare(
                    self._team, belongings, self.holders, birth, self.device, before_copy
                )
        except GivenUp:
            return
        self._must_compare = False
        notices.replicas_compared()
        if self._arrival is None:
            return
        if was_apart:
            self._arrival.caveats.append(_BY_HAND)
        self._arrival.tell(self._trainer.state.global_step)
        self._arrival = None

    # A meeting

    def standing(self) -> str:
        return ""  # The mark says it all.

    def obstacle(self) -> str:
        assert self._mark is not None
        if self._mark.is_update:
            return limits.AMID_UPDATE if self._after_update is None else ""
        return limits.WRITTEN if self._reading.is_batch_lost else ""

    def send(self, link: Link) -> None:
        mark = self._mark
        assert mark is not None
        handover.send_model(link, self._progress.belongings)
        handover.send_large(link, mark.stage.snapshot.things)
        link.send_json(Tallies().read())
        if mark.is_update:
            assert self._after_update is not None
            handover.send_value(link, self._after_update.thaw())

    def receive(self, link: Link, mark: object) -> None:
        assert isinstance(mark, Mark)
        belongings = self._progress.belongings
        handover.receive_model(link, belongings)
        handover.receive_large(link, mark.stage.snapshot.things)
        Tallies().take_over(link.receive_json(), belongings.optimizers, to_rehearse=0)
        if mark.is_update:
            after = handover.receive_value(link, belongings.device, ())
            self._after_update = Frozen(after, is_own=True)
        self._mark = mark
        self._began_at = mark.began_at
        self._reading.follow(mark.trail)
        self._member.catch_up_seconds = mark.trail.seconds
        self._donor = link.peer
        self._is_behind = True
        self.has_model = True

    def go_on(self, standings: set[str], verdict: Verdict) -> None:
        self._must_compare = True
        # The newcomer knows nothing of earlier failures, and all ranks must decide alike.
        skips.forget()
        rechecks.forget()

    # A newcomer

    def _repeat_start(self, epoch: int, loader: object) -> bool:
        """Returns whether this is the epoch of the mark."""
        trainer = self._trainer
        mark = self._mark
        assert mark is not None
        if epoch == mark.trail.epoch:
            self._reading.repeat_evaluations()

        def greet() -> None:
            self._may_call_back = True
            try:
                handler = trainer.callback_handler
                handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            finally:
                self._may_call_back = False

        self._reading.repeat_start(epoch, loader, greet)
        return epoch == mark.trail.epoch

    def _begin_run_up(self, begin_window: Callable[..., Any]) -> Any:
        assert self._mark is not None
        batches: list[object] = [{}] * self._mark.trail.size
        self._run_up.enter_context(wrapped([(self._trainer.optimizer, "step", do_nothing)]))
        return begin_window(lambda: (batches, None))

    def _take_over_at_update(self) -> None:
        assert self._after_update is not None
        self._run_up.close()
        after, has_stepped, has_drawn = self._after_update.thaw()
        # The checkpoint's place is that of the step's start, and the update has followed it.
        keepers = [step.keeper for step in tracker.thread.open_steps if step.keeper is not None]
        for keeper in keepers:
            keeper.updates -= has_stepped
        self._take_over()
        self._progress.put_after_update(after)
        for keeper in keepers:
            keeper.updates += has_stepped
        if has_drawn and self._arrival is not None:
            self._arrival.caveats.append(_DRAWN)

    def _take_over(self) -> None:
        member = self._member
        mark = self._mark
        assert mark is not None and member.summons is not None
        self._put(mark)
        self._guard.mark_checkpoint_place()
        self._is_behind = False

        loss = Verdict((member.own_departure().cause(),))
        arrival = notices.Arrival(self._team.rank, loss, member.summons.died_at, self._donor)
        if not self._has_same_batches:
            arrival.caveats.append(_OTHER_BATCHES)
        if member.set_up.tape.gap:
            gap = member.set_up.tape.gap
            arrival.caveats.append(f"the result of the collective at {gap} was too large to keep")
        arrival.caveats += self._progress.caveats(mark.stage)
        self._arrival = arrival
