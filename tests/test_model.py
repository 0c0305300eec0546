"""spin checks every interleaving of the protocol's model."""

import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[1] / "docs/protocol.pml"


@pytest.mark.skipif(not (shutil.which("spin") and shutil.which("gcc")), reason="it needs spin and gcc")
@pytest.mark.parametrize(
    ("flags", "told"),
    [([], "errors: 0"), (["-DWITHOUT_OBJECTION"], "errors: 1"), (["-DWITHOUT_READY"], "violated  !(filler")],
)
def test_the_model(flags, told, tmp_path):
    shutil.copy(MODEL, tmp_path)
    for command in (["spin", *flags, "-a", MODEL.name], ["gcc", "-O1", "-w", "-DSAFETY", "pan.c"], ["./a.out", "-w24"]):
        output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=250).stdout
    assert told in output
    assert flags or not ("Search not completed" in output or "depth too small" in output)
