"""What becomes of each block: a team that outlasts the jobs of the generations."""

from __future__ import annotations

import os
import signal
import threading
import weakref
from collections.abc import Sequence

import torch.distributed as dist

from collsafe._backends.c10d import current
from collsafe._backends.single import SingleTeam
from collsafe._protocol import report
from collsafe._protocol.causes import asks_to_exit, causes_of
from collsafe._protocol.facts import BACKWARD
from collsafe._protocol.messages import Problem, Verdict
from collsafe._respawn.member import GivenUp, Member, Mode
from collsafe._respawn.stretch import Entered, Left, OpenBlock, Stretch
from collsafe._respawn.tape import OffTape
from collsafe._runtime.block import Block, Failed
from collsafe._runtime.cpython.unwind import Unwind
from collsafe._runtime.team import Relayed, Team
from collsafe._settings import log
from collsafe._torch import successors
from collsafe._torch.device import cuda
from collsafe.errors import RankError

__protected__ = True

_FAILED_BLOCK = "a block has failed outside a step's forward and backward passes"


class LastingTeam(Relayed):
    """Passes each call on to the present job's team for the same ranks, if there is one."""

    def __init__(
        self, member: Member, group: dist.ProcessGroup | None, ranks: tuple[int, ...]
    ) -> None:
        self._member = member
        self._group = None if group is None else weakref.ref(group)
        self._world = weakref.ref(dist.group.WORLD)
        self.rank = dist.get_rank()
        self.ranks = ranks
        self._spans_all = len(ranks) == dist.get_world_size()
        self._latest: Team | None = None

    def present(self) -> Team | None:
        member = self._member
        is_in_job = member.job is not None or not member.life.is_newcomer
        if is_in_job and dist.group.WORLD is not None and dist.group.WORLD is self._world():
            group = None if self._group is None else self._group()
            if group is not None and group is not dist.group.WORLD:
                # A team is named after its group, and only successors have one name on all ranks.
                group = successors.in_service(group) or group
            self._latest = current.team_of_job(group, None if group is not None else self.ranks)
        return self._latest

    def _find(self) -> Team:
        team = self.present()
        assert team is not None
        return team

    def connect(self, timeout: float) -> None:
        """Do nothing, like the teams on the store."""

    def is_spoiled(self) -> bool:
        team = self.present()
        return team is not None and team.is_spoiled() and not self._member.is_paused

    def explain_stall(self, reason: str) -> Verdict | None:
        team = self.present()
        return None if team is None else team.explain_stall(reason)

    def end(self, verdict: Verdict, ident: int) -> bool:
        team = self.present()
        return team is not None and team.end(verdict, ident)

    # Entering

    def enter(self, block: Block) -> None:
        member = self._member
        if not self._is_loops_thread():
            self._find().enter(block)
            return
        if member.mode is Mode.ASIDE and member.is_unsettled:
            raise GivenUp  # The newcomer knows nothing of what led up to this.
        opened = OpenBlock(block, self._find)
        if member.mode is not Mode.ALONE:
            attach(member, opened)
        member.open_blocks.append(opened)
        if member.mode is Mode.HELD:
            for stretch in member.stretches():
                stretch.add(Entered(opened))

    def _is_loops_thread(self) -> bool:
        member = self._member
        return threading.get_ident() == member.thread_ident and os.getpid() == member.pid

    # Leaving

    def leave(self, block: Block, error: BaseException | None) -> Failed | None:
        member = self._member
        opened = next((found for found in member.open_blocks if found.block is block), None)
        if opened is None:
            return self._find().leave(block, error)  # It is another thread's.
        if os.getpid() != member.pid:
            return None  # In a forked child, any exception propagates unchanged.

        own_sums = block.sums
        mode = member.mode
        has_passed = False
        try:
            if mode is Mode.ALONE:
                return self._leave_alone(block, error)
            failed = self._leave_with_peers(opened, error)
            has_passed = failed is None
            return failed
        finally:
            member.open_blocks.remove(opened)
            opened.is_open = False
            if mode is not Mode.ALONE:
                self._note_exit(Left(opened, own_sums), mode, has_passed)
            if opened is member.step_block:
                member.step_block = None
                member.has_step_passed = has_passed
                if member.mode in (Mode.STEP, Mode.HELD):
                    member.mode = Mode.ASIDE
            del error

    def _leave_alone(self, block: Block, error: BaseException | None) -> Failed | None:
        member = self._member
        if isinstance(error, Unwind):
            raise error
        if error is not None:
            return Failed(Verdict(causes_of(error, self.rank, ""), block.name), error)
        if member.tape is not None:
            try:
                member.tape.play_block(block)
            except OffTape as difference:
                member.give_up_as_newcomer(str(difference))
        return None

    def _leave_with_peers(self, opened: OpenBlock, error: BaseException | None) -> Failed | None:
        member = self._member
        block = opened.block
        own_sums = block.sums
        _die_if_poisoned(member, error)
        while member.final_verdict is None:
            if opened.team is not None:
                # What collsafe issues to recover from a failure is no part of any stretch.
                with member.in_mode(Mode.PLAIN):
                    failed = opened.team.leave(block, error)
                opened.team = None
                if failed is None or not member.is_paused:
                    return failed
            if not self._goes_on_after_loss(opened, error):
                break
            block.sums = own_sums
        assert member.final_verdict is not None
        if error is not None and asks_to_exit(error):
            raise error
        return Failed(member.final_verdict, None)

    def _goes_on_after_loss(self, opened: OpenBlock, error: BaseException | None) -> bool:
        """Returns True once the block is open in a new job, and False if the job has failed.

        Raises ``GivenUp`` where the block is given up.
        """
        member = self._member
        if error is not None and asks_to_exit(error):
            member.fail(f"rank {self.rank} was asked to exit")
            return False
        if member.mode in (Mode.STEP, Mode.ASIDE):
            if not member.awaits_newcomer():
                return False
            if opened is member.step_block and not _discard(member, opened.block):
                return False
            raise GivenUp
        if error is not None:
            member.spoil(_FAILED_BLOCK)
        return member.replace()

    def _note_exit(self, left: Left, mode: Mode, has_passed: bool) -> None:
        member = self._member
        opened = left.opened
        if member.tape is not None:
            member.tape.record_block(opened.block)
        if mode is Mode.SET_UP and not has_passed:
            member.set_up_obstacle = "a block has failed before the loop"
        elif mode is Mode.HELD and has_passed:
            for stretch in member.stretches():
                stretch.add(left)
        elif mode is Mode.HELD:
            member.spoil(_FAILED_BLOCK)
        if not has_passed or opened is member.step_block:
            member.withdraw_offer()
        elif self._spans_all and mode in (Mode.HELD, Mode.STEP):
            member.note_vote()


def attach(member: Member, opened: OpenBlock) -> None:
    """Enter the block in the present job, unless that has paused. Its exit then finds the loss."""
    if member.is_paused:
        return
    team = opened.find_team()
    try:
        team.enter(opened.block)
    except RankError:
        if not member.is_paused:
            raise
    else:
        opened.team = team


def end_rehearsal(member: Member) -> None:
    """A newcomer has come to the update of its mark, and runs the rest of the step for real."""
    member.mode = Mode.HELD
    for opened in member.open_blocks:
        if opened.team is None:
            attach(member, opened)
    member.stretch = Stretch(member.open_blocks)


def discard_alone(member: Member, block: Block) -> Problem | None:
    """Put a step back, as for a retry, but with no peer. Returns why that cannot be done."""
    with member.in_mode(Mode.ALONE):
        problem = block.state.discard({*block.state.facts(), BACKWARD})
        if problem is None:
            block.state.rewind()
    return problem


def _discard(member: Member, block: Block) -> bool:
    """Put back a step that has lost a rank. If that fails, so does the job."""
    job = member.job
    assert job is not None
    # Until the abort is through, an operation of the step may yet write to its tensors.
    job.is_released.wait(member.patience)
    problem = discard_alone(member, block)
    if problem is not None:
        member.fail(f"rank {job.rank} cannot put its step back: {problem.detail}")
    return problem is None


def _die_if_poisoned(member: Member, error: BaseException | None) -> None:
    """A process whose device is unusable makes way for a newcomer, if one can come."""
    if error is None or member.members is None or not member.members.has_budget_left:
        return
    problem = cuda.poisoned_context(error)
    if problem is None:
        return
    verdict = Verdict(causes_of(error, dist.get_rank(), ""), problem=problem)
    log.error("collsafe: this process ends, to be replaced. %s", report.render(verdict))
    member.life.locker.last_words.put(f"it ended itself, since {problem.detail}")
    os.kill(os.getpid(), signal.SIGKILL)


class LastingTeams:
    """Finds the lasting team for a group or for some ranks, as ``current.team_for`` does."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._by_world: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, LastingTeam]]
        self._by_world = weakref.WeakKeyDictionary()
        self._alone: SingleTeam | None = None

    def find(self, group: dist.ProcessGroup | None, ranks: Sequence[int] | None) -> Team | None:
        world = dist.group.WORLD
        assert world is not None
        if os.getpid() != self._member.pid:
            return None if self._member.life.is_newcomer else current.team_of_job(group, ranks)
        if group is None and ranks is None:
            group = world
        teams = self._by_world.setdefault(world, {})
        key = tuple(ranks or ()) if group is None else group.group_name
        if key not in teams:
            if current.is_on_its_own(world):
                return None
            members = ranks if group is None else dist.get_process_group_ranks(group)
            teams[key] = LastingTeam(self._member, group, tuple(sorted(members or ())))
        team = teams[key]
        if len(team.ranks) > 1:
            return team
        self._alone = self._alone or SingleTeam(team.rank)
        return self._alone
