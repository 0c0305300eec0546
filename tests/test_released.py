"""A program that was written against a release keeps working."""

import json
from pathlib import Path

import pytest

from .surface import surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def test_no_name_or_flag_is_gone():
    assert RELEASED.keys() - surface().keys() == set()


@pytest.mark.parametrize(
    "name", [name for name, parameters in RELEASED.items() if parameters is not None]
)
def test_every_call_still_means_the_same(name):
    old, new = RELEASED[name], surface()[name]
    positional = [each for each in old if each[1] not in ("KEYWORD_ONLY", "VAR_KEYWORD")]
    assert new[: len(positional)] == positional and all(each in new for each in old)
    assert [
        each
        for each in new
        if each not in old and each[2] is None and not each[1].startswith("VAR_")
    ] == []
