"""Choose the loop that keeps no more than its options need."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from collsafe import _run_options, _settings
from collsafe._course.course import Course, is_inside_a_loop
from collsafe._course.feed import Feed, parts_of
from collsafe._recovery.exchange import team_of
from collsafe._recovery.options import StepOptions
from collsafe._recovery.retrying.tries import RetryStyle

_NO_SUPERVISOR = (
    "the rank had no supervisor as it imported torch. Start the ranks with a launcher that sets "
    "RANK and WORLD_SIZE, such as torchrun, under collsafe run"
)
_LATER_LOOP = (
    "it covers only the program's first loop over steps, and only if nothing has trained before. "
    "Give that loop all epochs"
)


def course_for(
    feed: Feed, target: object, options: StepOptions, style: RetryStyle, state: Sequence[object]
) -> Course:
    """The modules that need torch are imported only here, since a loop on MPI may have none."""
    team = team_of(target)
    policy = options.policy
    # The fetches are not repeated, so a loader that was put back would lose its place.
    loaders_ids = set(map(id, parts_of(feed.data)))
    state = [thing for thing in state if id(thing) not in loaders_ids]
    if "torch" not in sys.modules or _settings.latest.disable:
        return Course(feed, target, options._replace(restore=(*options.restore, *state)), style)

    from collsafe._course import belongings, cover, rewinder, takeover
    from collsafe._respawn import member, notices

    all_state = (*state, *options.restore)
    if policy.skip or policy.retry:
        untrained = belongings.untrained_among(state, target)
        options = options._replace(restore=(*options.restore, *untrained))
    worker = member.member
    if worker is not None and worker.is_setting_up and len(team.ranks) > 1:
        kind = takeover.Takeover if worker.life.is_newcomer else cover.Cover
        return kind(feed, target, options, style, all_state, worker)

    is_asked = _run_options.RESPAWN.text().lower() not in ("", *_settings.OFF)
    is_first = len(team.ranks) > 1 and team.rank == team.ranks[0]
    if is_asked and is_first and not is_inside_a_loop():
        notices.cannot_help(_NO_SUPERVISOR if worker is None else _LATER_LOOP)
    if policy.retry:
        return rewinder.Rewinder(feed, target, options, style, all_state)
    return Course(feed, target, options, style)
