"""``collsafe status`` on a trainer under ``guard``."""

import os

import pytest
import torch

import collsafe
from collsafe._runtime import journal

from .test_status import until_found

transformers = pytest.importorskip("transformers")
Trainer = transformers.Trainer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.ranks(2)
def test_under_guard_it_gives_the_trainers_step_and_the_users_line(rank, shared_tmp_path):
    os.environ["COLLSAFE_JOURNAL"] = str(shared_tmp_path)
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, x):
            if rank == 1 and trainer.state.global_step == 2:
                seen.append(until_found(shared_tmp_path, lambda job: job.holdup))
                assert seen[0].step == journal.present_step() >= 2
            return {"loss": super().forward(x).sum()}

    arguments = transformers.TrainingArguments(
        shared_tmp_path / "output", use_cpu=True, max_steps=4, save_strategy="no", report_to=[]
    )
    rows = [{"x": torch.ones(4)}] * 64
    trainer = Trainer(Model(4, 1), arguments, train_dataset=rows)
    collsafe.guard(trainer).train()
    if rank == 1:
        (job,) = seen
        assert (job.size, job.holdup.waiting, job.holdup.late) == (2, (0,), (1,))
        assert job.place_of(1).startswith("running at test_status.py:")  # In until_found.
