"""``collsafe run`` around ms-swift's command, in ``tox -e swift``."""

import json
from importlib.util import find_spec

import pytest

from .fine_tuning import run_line, write_configuration, write_data, write_model
from .support import free_port

pytestmark = [
    pytest.mark.skipif(not find_spec("swift"), reason="only tox -e swift has ms-swift"),
    pytest.mark.filterwarnings("ignore"),
]


def test_a_step_is_retried_another_is_skipped_and_the_run_finishes(tmp_path):
    write_model(tmp_path / "model")
    write_data(
        tmp_path / "data", lambda text: {"messages": [{"role": "assistant", "content": text}]}
    )
    write_configuration(
        tmp_path / "job.yaml",
        model="model",
        model_type="llama",
        template="default",
        dataset="data/train.jsonl",
        output_dir="out",
        add_version=False,
        use_cpu=True,
        torch_dtype="float32",
        fp16=False,
        gradient_accumulation_steps=1,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        dataloader_num_workers=0,
        max_steps=6,
        logging_steps=1,
        # Without these, it would report to its hub.
        check_model=False,
        use_hf=True,
        report_to="none",
    )
    result = run_line(
        "collsafe run --retry oom --skip nonfinite --rescue --journal logs swift pt job.yaml",
        tmp_path,
        NPROC_PER_NODE=2,
        MASTER_PORT=free_port(),
        MODELSCOPE_CACHE=tmp_path / "cache",
        COLLSAFE_INJECT="oom@backward:rank=1,step=1; nan@forward:rank=0,step=3",
    )

    assert result.returncode == 0 and "no effect" not in result.stderr, result.stderr
    assert "world_size: 2" in result.stdout + result.stderr
    state = json.loads((tmp_path / "out/checkpoint-6/trainer_state.json").read_text())
    last_log = state["log_history"][-1]
    assert (last_log["retries"], last_log["skips"]) == (1, 1), result.stderr
    journals = tmp_path.glob("logs/*.jsonl")
    lines = [line for path in journals for line in path.read_text().splitlines()]
    assert {"retry", "skip"} <= {json.loads(line)["kind"] for line in lines}
