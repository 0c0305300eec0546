"""The fault ``bit_flip``, and what the report makes of transient faults."""

import json

import numpy
import pytest
import torch

from collsafe.cli import main
from collsafe.testing import _faults


def flip(value):
    return _faults.find("bit_flip").fire(_faults.Shot("spec", None, value))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_flip_changes_one_bit_of_one_number_in_a_copy(dtype):
    values = torch.tensor([[3.0, -0.25], [0.0, 0.125]], dtype=dtype).t()
    labels, flipped, other = flip([torch.arange(2), values, values])
    assert other is values and labels.tolist() == [0, 1]
    assert (flipped != values).nonzero().tolist() == [[1, 0]]
    assert flipped[1, 0] < -1e4 and flipped.isfinite().all()


def test_arrays_and_numbers_have_bits_too_and_integers_are_left_alone():
    assert flip(numpy.array([0.25, 7.0])).tolist() == [flip(0.25), 7.0] == [2.0**1022, 7.0]
    with pytest.raises(_faults.NothingToSpoil):
        flip([torch.arange(3), torch.empty(0)])


def test_the_report_names_a_host_with_several_transient_faults(tmp_path, capsys):
    sources = [("a", [5], ["n1"]), ("b", [1], ["n1"]), ("b", [2], ["n2"]), *[("b", [], [])] * 2]
    lines = [
        {
            "collsafe": 1,
            "kind": "transient",
            "time": 1e9,
            "job": job,
            "ranks": ranks,
            "hosts": hosts,
        }
        for job, ranks, hosts in sources
    ]
    (tmp_path / "x.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    main(["report", str(tmp_path)])
    alarms = [line for line in capsys.readouterr().out.splitlines() if "hardware" in line]
    assert alarms == [
        "Test the hardware of n1: 2 of the 5 transient faults arose there, on ranks 1, 5."
    ]
    main(["report", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["faulty_hosts"] == [
        {"host": "n1", "faults": 2, "of": 5, "ranks": [1, 5]}
    ]
