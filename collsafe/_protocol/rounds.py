"""What each round collects, and what the last rank to file concludes from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import catchup, compare, verdict
from .member import Meeting, Round
from .messages import Account, Body, Consent, Draft, Release, Snapshot

REPORT_TYPES: dict[Round, type] = {
    Round.AUDIT: Snapshot,
    Round.FREEZE: Snapshot,
    Round.READY: Release,
    Round.ACCOUNT: Account,
    Round.CONSENT: Consent,
}


def conclude(round_: Round, meeting: Meeting, team: Sequence[int], block: str, reports: Sequence[Any]) -> Body:
    if round_ is Round.AUDIT:
        return compare.audit(team, reports)
    if round_ is Round.FREEZE:
        return catchup.plan(team, reports)
    if round_ is Round.READY:
        return Release()
    if round_ is Round.ACCOUNT:
        assert meeting.plan is not None
        found = meeting.plan.causes or (meeting.diagnosis.causes if meeting.diagnosis else ())
        return Draft(verdict.draft(block, reports, found, meeting.plan.problem))
    assert meeting.draft is not None
    return verdict.finalize(meeting.draft, reports)
