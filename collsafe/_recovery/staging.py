"""Write a checkpoint so that it appears whole or not at all.

It is written in a *stage*: a hidden folder beside its final place, where no trainer looks. Only
when every rank that writes has finished are the files checked, synced and given their final name.
If anything fails, what was written stays in the stage, since it may be the only copy of the work.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from collsafe._backends.plain import PlainTeam
from collsafe._protocol.causes import message_of
from collsafe._protocol.sums import Key
from collsafe._protocol.text import first_line
from collsafe._recovery import checkpoint_files
from collsafe._recovery.exchange import add_up
from collsafe._recovery.saving import Saved
from collsafe._runtime.team import Team
from collsafe._settings import log
from collsafe.errors import Failure, RankError

__protected__ = True


class IncompleteCheckpoint(OSError):
    """The save has returned, but what it wrote could not be loaded."""


@dataclass(frozen=True)
class Plan:
    """How one checkpoint is to be written."""

    folder: Path
    """Where it is to appear."""
    write: Callable[[Path], Path]
    """Writes into the empty folder that it is given. Returns the file or folder to publish."""
    publish: Callable[[Path], Saved]
    """Gives what ``write`` returned its final name, once it has been checked."""
    is_sharded: bool = False
    """Whether the checkpoint is useless without the files of every rank."""
    publishes: bool | None = None
    """Whether this rank may publish what all have written. None leaves it to the lowest rank."""
    find: Callable[[], Saved | None] | None = None
    """Looks for the same checkpoint, finished, so that it need not be written again."""


def save_alone(plan: Plan, name: str) -> Saved:
    """Save from this rank alone. ``name`` must be unique among the saves of all ranks."""
    found = plan.find() if plan.find is not None else None
    if found is not None:
        return found
    stage = _Stage(plan, name)
    try:
        return stage.publish(stage.write())
    finally:
        stage.remove_if_empty()


def save_together(plan: Plan, name: str, team: Team, timeout: float | None) -> Saved:
    """Save on all ranks. Each calls it with the same ``name``, and the process groups must work.

    Raises:
        RankError: Any rank has failed or is lost. All ranks that are left raise it.
    """
    is_first = team.rank == team.ranks[0]
    publishes = is_first if plan.publishes is None else plan.publishes
    stage = _Stage(plan, name)
    written = stage.path

    def find() -> Saved | None:
        return plan.find() if is_first and plan.find is not None else None

    def write() -> None:
        nonlocal written
        written = stage.write()
        stage.sign(team.rank)

    def publish() -> Saved | None:
        if not (publishes and stage.claim()):
            return None
        try:
            if plan.is_sharded:
                stage.require_signatures(team.ranks)
            return stage.publish(written)
        finally:
            stage.remove_if_empty()

    found = on_every_rank(team, "the checkpoint's start", find, timeout)
    if found is not None:
        return found
    try:
        on_every_rank(team, "the checkpoint", write, timeout)
        saved = on_every_rank(team, "the checkpoint's end", publish, timeout)
        if saved is None:
            raise IncompleteCheckpoint(f"no rank could give {stage.path} its name")
    except BaseException:
        if publishes:
            stage.remove_if_empty()
            remains = remains_of(plan, name)
            if remains is not None:
                log.error("collsafe: a checkpoint has failed. Its files are kept in %s", remains)
        raise
    return saved


def remains_of(plan: Plan, name: str) -> Path | None:
    """The folder with what a failed save has written. None if it wrote nothing."""
    files = _Stage(plan, name).files
    return files if checkpoint_files.has_files(files) else None


def on_every_rank(
    team: Team, name: str, work: Callable[[], Saved | None], timeout: float | None
) -> Saved | None:
    """Run ``work`` on every rank, and return the result of the lowest rank that has one.

    If any rank raises, all do. The work is done inside a block, so that a rank which fails releases
    the peers that wait for it in a collective of the save.
    """

    def report() -> dict[Key, float]:
        try:
            result = work()
        except Exception as trouble:
            if not isinstance(team, PlainTeam):
                raise
            # A PlainTeam does not pass errors on to the other ranks, so send this one as a value.
            failure = [type(trouble).__name__, first_line(message_of(trouble))]
            return {json.dumps({"failure": failure}): 1.0}
        if result is None:
            return {}
        return {json.dumps({"saved": [result.description, result.path, result.is_new]}): 1.0}

    sums = add_up(team, name, report, timeout)
    reports = {summed.first: json.loads(str(key)) for key, summed in sums.items()}
    for rank in sorted(reports):
        if "failure" in reports[rank]:
            type_name, message = map(str, reports[rank]["failure"])
            failure = Failure(rank, "", type_name, message, traceback="")
            raise RankError(f"rank {rank} raised {type_name} in {name}: {message}", [failure])
    if not reports:
        return None
    description, path, is_new = reports[min(reports)]["saved"]
    return Saved(str(description), str(path), bool(is_new))


class _Stage:
    """The hidden folder of one save. What is written lies in a folder of its own inside it."""

    def __init__(self, plan: Plan, name: str) -> None:
        self._plan = plan
        self.path = plan.folder / f".rescue-{name}"
        self.files = self.path / "files"

    def write(self) -> Path:
        self.files.mkdir(parents=True, exist_ok=True)
        return self._plan.write(self.files)

    def sign(self, rank: int) -> None:
        """Leave a mark, to show that this rank shares the folder and wrote no local one."""
        (self.path / f"rank-{rank}").touch()

    def require_signatures(self, ranks: tuple[int, ...]) -> None:
        for rank in ranks:
            if not (self.path / f"rank-{rank}").exists():
                raise IncompleteCheckpoint(
                    f"rank {rank} does not share the folder. Each host has its part in {self.files}"
                )

    def claim(self) -> bool:
        """True for only one of the ranks that share the stage. It alone may publish."""
        try:
            (self.path / "claimed").mkdir()
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def publish(self, written: Path) -> Saved:
        flaw = checkpoint_files.flaw_of(written)
        if flaw is not None:
            raise IncompleteCheckpoint(flaw)
        checkpoint_files.make_links_relative(written)
        checkpoint_files.sync_all(written)
        saved = self._plan.publish(written)
        checkpoint_files.sync(self._plan.folder)
        self._remove()
        return saved

    def remove_if_empty(self) -> None:
        if not checkpoint_files.has_files(self.files):
            self._remove()

    def _remove(self) -> None:
        # Rename it first, or a slower rank could claim it while it is being emptied.
        doomed = self.path.with_name(f"{self.path.name}-removed")
        with contextlib.suppress(OSError):
            self.path.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)


def rename_unless_taken(written: Path, final: Path) -> bool:
    """Give a file or folder a name that nothing has. Returns False if something has it."""
    if os.path.lexists(final):
        return False
    try:
        if written.is_dir():
            os.rename(written, final)  # It fails if another saver's folder has just come there.
        else:
            os.link(written, final)  # Link, since a rename would replace another saver's file.
    except OSError:
        if os.path.lexists(final):
            return False
        os.rename(written, final)  # This file system has no links.
    return True
