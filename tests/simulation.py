"""The protocol's pure parts, run by model ranks whose every step a seeded scheduler interleaves.

Each rank is two generators, its block thread and its monitor, which yield at each access to the store. Yielding a
function means waiting until that returns true.
"""

import collections
import contextlib
import random

from collsafe._protocol import exceptions, rounds, wire
from collsafe._protocol.ledger import Ledger
from collsafe._protocol.machine import Member, Object, Round
from collsafe._protocol.messages import Account, Alarm, Audit, Consent, Event, Release, Snapshot, Verdict
from collsafe._protocol.ops import Call, Channel, Op
from collsafe._protocol.tally import Standing, Tally


class Unwind(BaseException):
    pass


class Dead(BaseException):
    pass


class World:
    def __init__(self, size, program, seed, impatient=False):
        self.team, self.tally, self.random = tuple(range(size)), Tally(size), random.Random(seed)
        self.counters, self.gates, self.log, self.reports = collections.Counter(), set(), [], {}
        self.issued = collections.defaultdict(lambda: collections.defaultdict(list))
        """By group and rank: each operation's size, and whether it was a stand-in."""
        self.impatient = impatient
        self.ranks = [Rank(self, rank, program) for rank in self.team]

    def run(self):
        """False if it ends with ranks that can never move."""
        threads = {rank.thread(): None for rank in self.ranks}
        actors = {**threads, **{rank.monitor(): None for rank in self.ranks}}
        # Very unequal speeds find the races that a fair scheduler would hardly ever reach.
        speed = {actor: self.random.choice([1, 1, 10, 100]) for actor in actors}
        while any(thread in actors for thread in threads):
            ready = [actor for actor, wait in actors.items() if wait is None or wait()]
            if not ready:
                return False
            (actor,) = self.random.choices(ready, [speed[each] for each in ready])
            try:
                actors[actor] = next(actor)
            except StopIteration:
                del actors[actor]
        return True


class Rank:
    def __init__(self, world, rank, program):
        self.world, self.rank, self.program = world, rank, program
        self.member, self.ledger = Member(), Ledger(rank, world.team)
        self.ledger.settle({})
        self.path, self.starts, self.order, self.cursor = [], [], 0, 0
        self.exposed, self.causes, self.outcomes = False, (), {}

    def issue(self, group, size, stand_in=False):
        op = Op(Call("allreduce_", inputs=(("float32", (size,)),)), order=self.order, pending=True)
        self.order += 1
        self.ledger.record(Channel(str(group), "gloo"), op, group)
        mine = self.world.issued[group][self.rank]
        mine.append((size, stand_in))
        return len(mine) - 1

    def finished(self, group, position):
        return all(len(self.world.issued[group][peer]) > position for peer in group)

    def thread(self):
        with contextlib.suppress(Dead):
            yield from self.statements(self.program)

    def statements(self, statements):
        open_works = []
        for kind, *details in statements:
            yield
            if kind == "fail" and self.rank == details[0]:
                raise ValueError(details[1])
            if kind == "block":
                yield from self.block(*details)
            if kind in ("sync", "async") and self.rank in details[0]:
                if self.member.meeting.frozen:
                    raise Unwind
                open_works.append((details[0], self.issue(*details)))
                if kind == "sync":
                    yield from self.wait(*open_works.pop())
        for work in open_works:
            yield from self.wait(*work)

    def wait(self, group, position):
        if not self.exposed:
            yield lambda: self.finished(group, position) or self.member.fatal
        if self.exposed or self.member.fatal:
            raise Unwind
        operands = {self.world.issued[group][peer][position] for peer in group}
        assert len(operands) == 1, "operations that do not match were paired, or filler reached user code"

    def block(self, name, body):
        if self.member.fatal:
            raise Dead
        self.path.append(name)
        self.starts.append(self.order)
        self.member.depth += 1
        failed = True
        try:
            yield from self.statements(body)
            failed = False
        except ValueError as error:
            self.causes += exceptions.causes_of(error.with_traceback(None), self.rank, "host")
        except Unwind:
            pass
        self.member.at_exit = True
        try:
            self.outcomes[name] = yield from self.leave(failed)
            self.member.advance()
        finally:
            self.member.at_exit = False
            self.member.depth -= 1
            del self.path[-1], self.starts[-1]

    def until(self, done):
        yield lambda: done() or self.member.fatal
        if not done():
            self.outcomes[self.path[-1]] = "fatal"
            raise Dead

    def leave(self, failed):
        world, meeting = self.world, self.member.meeting
        if failed:
            self.member.want_alarm(Alarm(self.member.depth))
        elif not meeting.level:
            counts = self.ledger.counts()
            world.counters[meeting.number] += world.tally.ballot(self.ledger.share(self.path))
            standing = world.tally.after_ballot(world.counters[meeting.number])
            yield
            if standing is Standing.PASSED:
                world.gates.add(meeting.number)
            if standing is Standing.UNEVEN:
                self.member.propose(Audit())
            if world.impatient and world.random.random() < 0.1:  # Its timeout runs out, or Ctrl-C comes.
                if world.random.random() < 0.3:
                    meeting.doom = Verdict(problem="timeout")
                else:
                    self.member.want_alarm(Alarm(self.member.depth))
            yield from self.until(lambda: meeting.number in world.gates or meeting.level or meeting.passed)
            if meeting.number in world.gates or meeting.passed:
                self.ledger.settle(dict(meeting.passed.matched) if meeting.passed else counts)
                return "passed"
        yield from self.until(lambda: meeting.released or 0 < meeting.level < self.member.depth)
        if meeting.level < self.member.depth:
            raise Unwind
        assert not meeting.plan.problem, meeting.plan.problem
        for fill in meeting.plan.fills:
            if self.rank in fill.behind:
                group = next(group for group in world.issued if str(group) == fill.channel.group)
                self.issue(group, fill.issued[0][1].call.inputs[0][1][0], stand_in=True)
                yield
        meeting.offered[Round.ACCOUNT] = Account(self.rank, self.causes)
        yield from self.until(lambda: meeting.draft)
        meeting.offered[Round.CONSENT] = Consent(exceptions.raisable_kinds(meeting.draft))
        yield from self.until(lambda: meeting.final)
        self.ledger.settle(self.ledger.counts())
        self.exposed, self.causes = False, ()
        return meeting.final

    def monitor(self):
        world, member = self.world, self.member
        while True:
            yield lambda: member.duty() is not None or self.cursor < len(world.log)
            duty, meeting = member.duty(), member.meeting
            if isinstance(duty, Object):
                yield
                world.counters[meeting.number] += world.tally.objection
                standing = world.tally.after_objection(world.counters[meeting.number])
                yield
                if standing is Standing.PASSED:
                    world.gates.add(meeting.number)
                if meeting is member.meeting:
                    member.objection_counted(standing)
            elif isinstance(duty, Round):
                yield from self.file(meeting, duty)
            else:
                yield
                if self.cursor == len(world.log) and duty is not None:
                    world.log.append(wire.encode(duty))
                yield
                if self.cursor < len(world.log):
                    self.cursor += 1
                    member.hear(wire.decode(world.log[self.cursor - 1], Event))

    def file(self, meeting, round_):
        world, name = self.world, self.path[meeting.level - 1]
        report = meeting.offered.get(round_)
        if round_ is Round.READY:
            self.exposed, report = self.rank in meeting.plan.exposed, Release()
        elif report is None:
            report = Snapshot(self.rank, "", tuple(self.path), meeting.level, self.ledger.pages(), tuple(self.starts))
        meeting.filed.add(round_)
        data = wire.encode(report)
        yield
        filed = world.reports.setdefault((meeting.number, round_), {})
        filed[self.rank] = data
        if len(filed) == len(world.team):
            yield
            reports = [wire.decode(filed[rank], rounds.REPORT_TYPES[round_]) for rank in world.team]
            if meeting is self.member.meeting:
                self.member.propose(rounds.conclude(round_, meeting, world.team, name, reports))
