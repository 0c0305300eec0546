"""A trainer's step that runs again gives the numbers that it would have given, or none."""

import pytest
import torch
import torch.distributed as dist

import collsafe

from . import test_guard_lightning as lit
from . import test_guard_trainer as hf
from .support import batch
from .test_guard_retry import OOM, limit
from .test_guard_windows import BadBatch, fail_in_calls
from .test_stopping import Logger

pytestmark = [pytest.mark.ranks(2, timeout=300), pytest.mark.filterwarnings("ignore")]


def test_a_replay_that_gives_another_loss_costs_trainer_the_window(shared_tmp_path, caplog, rank):
    assert dist.get_world_size() == 2

    class Weigher(hf.transformers.TrainerCallback):
        """It sets a weight for each micro-batch, which a replay does not do."""

        def on_step_begin(self, *args, **kwargs):
            self.weight = 1.0

        def on_substep_end(self, *args, **kwargs):
            self.weight = 1.3

    def run(items, calls):
        trainer = hf.make_trainer(shared_tmp_path, hf.Items(items))
        weigher = Weigher()
        trainer.add_callback(weigher)
        plain = trainer.compute_loss
        trainer.compute_loss = lambda *args, **kwargs: weigher.weight * plain(*args, **kwargs)
        pending = fail_in_calls(trainer.model, calls)
        collsafe.guard(trainer, skip=BadBatch).train()
        assert not pending
        return hf.state(trainer)

    assert run(range(8), [3]) == run(range(4), [])
    assert ("gave another loss" in caplog.text) == (rank == 0)


def test_a_number_that_is_no_sum_and_no_mean_is_exact_or_left_out(caplog, rank):
    assert dist.get_world_size() == 2

    class Model(lit.Unbuffered):
        def training_step(self, inputs, index):
            outputs = self.body(inputs)
            # Only on rank 1 does it depend on the draws, which the check holds still.
            noisy = (outputs + torch.rand_like(outputs)).std() if rank else outputs.mean()
            self.log_dict({"spread": outputs.std(), "noisy": noisy}, sync_dist=True)
            return {"loss": outputs.square().mean(), "noisy": noisy.detach()}

        def on_train_batch_end(self, outputs, *_):
            self.returned = outputs["noisy"]

    def run(is_guarded):
        entries = []
        trainer = lit.make_trainer(log_every_n_steps=1)
        trainer.logger = Logger(entries)
        model = Model()
        refused = []
        if is_guarded:
            refused = limit(model.body[-1], 3, when=lambda: trainer.global_step == 1)
            collsafe.guard(trainer, retry=OOM)
        trainer.fit(model, torch.utils.data.DataLoader([batch(0), batch(1)], None))
        assert bool(refused) == bool(is_guarded and rank)
        assert model.returned.isnan() == is_guarded
        return [metrics for _, metrics in entries if "spread" in metrics]

    expected = run(False)
    found = run(True)
    if rank == 0:
        assert found[0]["noisy"] and "noisy" not in found[1]
        assert found[1]["spread"] == pytest.approx(expected[1]["spread"], rel=1e-5)
        assert "the logged value 'noisy' is left out" in caplog.text
