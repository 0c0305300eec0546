"""A team of one process. It raises the same errors as a team of many."""

from __future__ import annotations

import socket

from .._protocol import exceptions, verdict
from .._protocol.messages import Account, Consent, Verdict
from .base import Block, Failed, free_frames


class SingleTeam:
    def __init__(self, rank: int = 0) -> None:
        self.rank = rank
        self.ranks: tuple[int, ...] = (rank,)
        self._damage: Verdict | None = None

    def connect(self, timeout: float) -> None:
        pass

    def enter(self, block: Block) -> None:
        if self._damage is not None:
            raise exceptions.build(self._damage, exits=False)

    def leave(self, block: Block, error: BaseException | None) -> Failed | None:
        if self._damage is not None:
            return Failed(self._damage, error)
        if error is None:
            return None
        causes = exceptions.causes_of(error, self.rank, socket.gethostname())
        free_frames(block, error)
        draft = verdict.draft(block.name, [Account(self.rank, causes, facts=tuple(block.state.facts()))])
        consent = Consent(exceptions.raisable_kinds(draft), block.state.discard(draft.facts))
        final = verdict.completed(draft, verdict.finalize(draft, [consent]))
        if final.problem:
            self._damage = final
        return Failed(final, error)

    def explain_stall(self, reason: str) -> Verdict | None:
        return None

    def end(self, verdict: Verdict, ident: int) -> bool:
        return False
