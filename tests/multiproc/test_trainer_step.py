"""The log and the journal give a step the number under which its trainer logs it."""

import pytest
import torch
import torch.distributed as dist

import collsafe

pytestmark = pytest.mark.filterwarnings("ignore")
OOM = torch.OutOfMemoryError


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("oom@backward:rank=1,step=0")
@pytest.mark.parametrize(("option", "words"), [("skip", "skipped"), ("retry", "retrying")])
def test_trainer_counts_its_first_step_as_1(option, words, shared_tmp_path, caplog, rank):
    assert dist.get_world_size() == 2
    from .test_guard_trainer import Items, make_trainer

    trainer, told = make_trainer(shared_tmp_path, Items(range(16))), []
    collsafe.guard(trainer, **{option: OOM}, on_incident=told.append).train()
    if rank == 0:
        assert [(record["step"], record["trainer_step"]) for record in told] == [(0, 1)]
        (line,) = [line for line in caplog.messages if f"{words} a step" in line]
        assert line.endswith("(the trainer's step 1)")


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.inject("oom@backward:rank=1,step=0")
def test_lightning_counts_its_first_step_as_0(caplog, rank):
    assert dist.get_world_size() == 2
    from .test_guard_lightning import fit, make_trainer

    fit(collsafe.guard(make_trainer(), skip=OOM), range(3))
    assert ("(the trainer's step 0)" in caplog.text) == (rank == 0)
