"""``collsafe run`` around the real commands that train from a configuration file."""

import json
import re
from pathlib import Path

import pytest

from .fine_tuning import run_line, write_configuration, write_data, write_model
from .support import free_port, write_script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

README = Path(__file__).parents[2] / "README.md"


def test_the_readmes_first_example_with_trl(tmp_path):
    pytest.importorskip("trl")
    write_model(tmp_path / "model")
    write_data(tmp_path / "data", lambda text: {"text": text})
    write_configuration(
        tmp_path / "job.yaml",
        model_name_or_path="model",
        dataset_name="data",
        output_dir="out",
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=2,
        max_steps=8,
        logging_steps=1,
        report_to="none",
        nproc_per_node=2,
        master_addr="127.0.0.1",
        master_port=free_port(),
    )
    line = re.search(r"```sh\n(.*)\n", README.read_text())[1]
    faults = "oom@backward:rank=1,step=1; nan@forward:rank=0,step=3; kill@backward:rank=1,step=6"
    result = run_line(line, tmp_path, COLLSAFE_INJECT=faults)

    assert result.returncode and "has no effect" not in result.stderr, result.stderr
    assert "RankLostError: lost rank 1" in result.stderr, result.stderr
    (state_file,) = tmp_path.glob("out/checkpoint-*/trainer_state.json")
    last_log = json.loads(state_file.read_text())["log_history"][-1]
    assert (last_log["retries"], last_log["skips"]) == (1, 1), result.stderr


CLI_SCRIPT = """
    import torch
    from lightning.pytorch import LightningModule
    from lightning.pytorch.cli import LightningCLI

    class BadBatch(Exception):
        pass

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, x, number):
            if (self.global_rank, number) == (1, 1):
                raise BadBatch
            return self.layer(x).square().mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(16, 4), 2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def on_train_end(self):
            print(f"{self.global_step} updates on {self.trainer.world_size} ranks", flush=True)

    if __name__ == "__main__":
        LightningCLI(Model)
"""
CALLBACK = {"class_path": "collsafe.LightningCallback", "init_args": {"skip": "badbatch"}}


@pytest.mark.parametrize(
    ("line", "strategy", "callbacks"),
    [
        ("collsafe run --skip BADBATCH train.py", "ddp", []),
        ("collsafe run --skip badbatch python -m train", "ddp_spawn", []),
        ("collsafe run -m train", "ddp", [CALLBACK]),
    ],
    ids=["option", "spawn", "callback"],
)
def test_lightning_cli_which_starts_its_own_ranks(line, strategy, callbacks, tmp_path):
    pytest.importorskip("jsonargparse")
    write_script(tmp_path, CLI_SCRIPT)
    trainer = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "enable_progress_bar": False}
    trainer |= {"strategy": strategy, "callbacks": callbacks}
    write_configuration(tmp_path / "job.yaml", trainer=trainer, seed_everything=0)
    result = run_line(f"{line} fit --config job.yaml", tmp_path, MASTER_PORT=free_port())

    assert result.returncode == 0, result.stderr
    assert result.stdout.count("3 updates on 2 ranks") == 2
    (message,) = re.findall(r"collsafe: .*", result.stderr)
    assert message.startswith("collsafe: skipped a step: rank 1 raised BadBatch")
