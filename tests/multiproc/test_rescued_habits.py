"""A rescue tells perturbations from lasting changes, and loses nothing that it wrote."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import collsafe

from .stacks import Plain, flatten
from .support import batch, ddp
from .sweep import Injected
from .test_rescue_to import last_line_of_rescue

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = 6


def rescue_loop(writes, fails_in, fails_at, through_data=True):
    """``writes`` has tuples of a place, a first step and a kind. Says what was saved.

    That is "exact" for the weight as a step has left it, "refused", or "wrong".
    """
    model = nn.Linear(4, 4)
    others = nn.Sequential(nn.Linear(4, 4), model)
    optimizer = torch.optim.SGD(others.parameters(), 0.1)
    sound = []
    saved = []
    offset = 0.0

    @torch.no_grad()
    def reach(step, place):
        nonlocal offset
        for at, first_step, kind in writes:
            if at == place and step >= first_step:
                weight = model.weight.data if through_data else model.weight
                if kind == "clamp":
                    weight.clamp_(-0.1, 0.1)
                else:
                    change = 1.0 if kind == "add" else -1.0
                    weight.add_(change)
                    offset += change
        if step < 0 or (place == "end" and not offset):
            sound[:] = [flatten(model.weight)]
        if (step, place) == (fails_in, fails_at):
            raise Injected

    reach(-1, "")
    with (
        pytest.raises(Injected),
        collsafe.rescue(lambda info: saved.append(flatten(model.weight)), others),
    ):
        for step in range(STEPS):
            reach(step, "start")
            others(torch.ones(4)).square().mean().backward()
            reach(step, "backward")
            reach(step, "ready")
            optimizer.step()
            optimizer.zero_grad()
            if not offset:
                sound[:] = [flatten(model.weight)]
            reach(step, "update")
            if not offset:
                sound[:] = [flatten(model.weight)]
            reach(step, "end")
    if not saved:
        return "refused"
    return "exact" if saved == sound else "wrong"


CLAMP = ("update", 0, "clamp")


def noise(added_at, undone_at, first_step):
    return [(added_at, first_step, "add"), (undone_at, first_step, "sub")]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("through_data", [True, False])
def test_noise_that_cannot_be_taken_out_is_refused(through_data):
    for writes, step, place in [
        (noise("start", "end", 0), 4, "backward"),
        (noise("start", "end", 0), 4, "update"),
        (noise("start", "end", 3), 3, "update"),
        (noise("backward", "end", 1), 4, "backward"),
        (noise("start", "ready", 0), 0, "backward"),
        (noise("start", "ready", 1), 1, "backward"),
        ([CLAMP, *noise("start", "ready", 4)], 4, "backward"),
    ]:
        assert rescue_loop(writes, step, place, through_data) == "refused", (writes, step, place)


@pytest.mark.ranks(1)
def test_a_clamp_beside_noise_is_not_lost_on_a_weight_that_was_not_sampled(monkeypatch):
    monkeypatch.setattr("collsafe._step.tracking.sample_history._OTHERS_SAMPLED", 1)
    sampled = nn.Linear(4, 4)  # noqa: F841  The oldest weight is the one that is sampled.
    assert rescue_loop([*noise("backward", "ready", 1), CLAMP], 2, "backward") == "refused"


@pytest.mark.slow
@pytest.mark.ranks(1, timeout=300)
@pytest.mark.parametrize("clamps", [[], [CLAMP]], ids=["plain", "clamped"])
def test_noise_is_never_saved(clamps):
    loops = itertools.product(("start", "backward"), ("ready", "end"), (0, 1, 3))
    for added_at, undone_at, first_step in loops:
        writes = [*noise(added_at, undone_at, first_step), *clamps]
        steps = range(first_step, first_step + 3)
        for step, place in itertools.product(steps, ("start", "backward", "update")):
            assert rescue_loop(writes, step, place) != "wrong", (writes, step, place)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("through_data", [True, False])
def test_a_loop_that_has_shown_its_habit_is_saved(through_data):
    for writes in (
        [("update", 0, "clamp")],
        [("update", 2, "clamp")],
        [("update", 0, "clamp"), ("update", 0, "clamp")],
        [("start", 0, "add"), ("ready", 0, "sub")],
        [("backward", 3, "add"), ("ready", 3, "sub")],
    ):
        assert rescue_loop(writes, 4, "backward", through_data) == "exact", writes


@pytest.mark.ranks(2)
@pytest.mark.parametrize("clamps_first", [False, True])
def test_a_wgan_is_saved(clamps_first):
    """The critic takes two updates for each of the generator's, and all its weights are clamped."""
    for last in (6, 7, 8):
        critic, generator = ddp(), ddp()
        optimizers = {net: torch.optim.SGD(net.parameters(), 0.1) for net in (critic, generator)}
        saved = []

        def clamp(critic=critic):
            for weight in critic.parameters():
                weight.data.clamp_(-0.01, 0.01)

        def weights(critic=critic, generator=generator):
            return flatten([*critic.parameters(), *generator.parameters()])

        def save(info, saved=saved, weights=weights):
            saved.append(weights())

        with pytest.raises(Injected), collsafe.rescue(save):
            for step in range(last + 1):
                net = generator if step % 3 == 2 else critic
                if net is critic and clamps_first:
                    clamp()
                expected = weights()
                net(batch(step)).mean().backward()
                if step == last:
                    raise Injected
                optimizers[net].step()
                optimizers[net].zero_grad()
                if net is critic and not clamps_first:
                    clamp()
        assert saved == ([expected] if dist.get_rank() == 0 else []), last


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0
        self.seen = []

    def forward(self, inputs):
        self.calls += 1
        self.seen.append(self.calls)
        return super().forward(inputs)

    def get_extra_state(self):
        return self.calls, list(self.seen)


@pytest.mark.ranks(2)
def test_extra_state_is_that_of_the_last_update(rank):
    model = ddp(Counting())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saved = []
    with (
        pytest.raises(Injected),
        collsafe.rescue(lambda info: saved.append(model.module.state_dict()["_extra_state"])),
    ):
        for step in range(3):
            model(torch.ones(4)).sum().backward()
            if step == 2:
                raise Injected
            optimizer.step()
    assert saved == ([(2, [1, 2])] if rank == 0 else [])


@pytest.mark.ranks(2)
def test_odd_notes_and_absolute_links_survive(shared_tmp_path):
    def save(info):
        torch.save(torch.ones(3), info.folder / "state.pt")
        (info.folder / "metrics.json").touch()
        (info.folder / "args.json").write_text(str({"lr": 0.1}))
        (info.folder / "latest.pt").symlink_to(info.folder / "state.pt")

    line = last_line_of_rescue(Plain(ddp()), save, shared_tmp_path)
    assert line == f"Rank 0 saved the state after 2 updates in {shared_tmp_path}/rescued-1."
    assert os.listdir(shared_tmp_path) == ["rescued-1"]
    assert torch.load(shared_tmp_path / "rescued-1/latest.pt").tolist() == [1, 1, 1]
