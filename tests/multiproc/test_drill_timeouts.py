"""A drill does not wait for a script's own timeouts, and calls only an endless wait a hang."""

import pytest

from collsafe.cli import main

from .support import write_script

SCRIPT = """
import torch.distributed as dist, collsafe, collsafe.testing
dist.init_process_group("gloo")
assert dist.get_world_size() == 2
with collsafe.agree_raise(timeout=float({timeout!r})):
    collsafe.testing.site("load", None)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "result"), [("3600", "1 all raised."), ("inf", "1 HUNG.")])
def test_a_stuck_rank_in_a_block_with_a_timeout_of_its_own(timeout, result, tmp_path, capsys):
    script = write_script(tmp_path, SCRIPT.format(timeout=timeout))
    main(["drill", "--inject=hang@load:rank=1", str(script)])
    assert result in capsys.readouterr().out
