"""milliseconds from an OOM in mid-backward until all ranks have done another step."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .figures import compare, free_port

WAYS = {
    "nvrx": "nvidia-resiliency-ext",
    "nvrx-tuned": "the same, its timers at 50 ms",
    "torchrun": "torchrun restart",
}
ROUNDS = int(os.environ.get("ROUNDS", "9"))


def measure(way: str, ranks: int) -> float:
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
    ]
    torchrun += [f"--master-port={free_port()}", f"--max-restarts={int(way == 'torchrun')}"]
    with tempfile.TemporaryDirectory() as folder:
        job = [str(Path(__file__).with_name("restarted_job.py")), way, folder, str(free_port())]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [*torchrun, *job], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        trained = max(float(Path(folder, f"trained{rank}").read_text()) for rank in range(ranks))
        return 1000 * (trained - float(Path(folder, "failed").read_text()))


def main() -> None:
    rivals = os.environ.get("RIVALS", ",".join(WAYS)).split(",")
    for ranks in map(int, os.environ.get("SIZES", "2,4").split(",")):
        rounds = [
            {way: measure(way, ranks) for way in ("collsafe", *rivals)} for _ in range(ROUNDS)
        ]
        found = {way: [each[way] for each in rounds] for way in rounds[0]}
        compare(
            f"{ranks} ranks",
            found.pop("collsafe"),
            {WAYS[way]: times for way, times in found.items()},
        )
