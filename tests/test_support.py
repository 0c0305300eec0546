"""What makes the other tests quick must not make them blind: sampling, and warm interpreters."""

import itertools
import signal
import sys

import pytest

from . import sampling, warm
from .multiproc.support import finish, run, start, write_script

GRID = list(itertools.product("ab", "cde", "fghi"))


def test_a_sample_has_every_value():
    chosen = sampling.choose(GRID, seed="any")
    assert len(chosen) == 4
    assert set(itertools.chain(*chosen)) == set("abcdefghi")


def test_a_sample_of_a_set_size_repeats_no_value_before_it_must():
    chosen = sampling.choose(GRID, seed="any", keep=2)
    assert len(chosen) == 2
    assert len(set(itertools.chain(*chosen))) == 6


def test_a_sample_of_pairs_has_every_pair():
    chosen = sampling.choose(GRID, seed="any", pairs=True)
    assert len(chosen) < len(GRID)
    for row in GRID:
        for pair in itertools.combinations(row, 2):
            assert any(set(pair) <= set(kept) for kept in chosen)


ENDINGS = {
    "returns": "pass",
    "exits": "sys.exit(3)",
    "raises": "raise KeyError('boom')",
    "is_killed": "os.kill(os.getpid(), 9)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_warm_interpreter_ends_as_a_new_one_does(ending, tmp_path):
    text = f"""
    import atexit, os, sys, threading
    print(__name__, __file__, sys.argv, sys.path[:2], os.getcwd(), os.environ["GIVEN"])
    atexit.register(lambda: print("hook", repr(getattr(sys, "last_value", None))))
    threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
    {ENDINGS[ending]}
    """
    script = write_script(tmp_path, text)
    results = []
    for python in (sys.executable, warm.python()):
        result = run(script, "-x", python=python, cwd=tmp_path, GIVEN=1, PYTHONPATH="/nowhere")
        results.append((result.returncode, result.stdout, result.stderr))
    assert results[0] == results[1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_ends_the_script(number, tmp_path):
    script = write_script(tmp_path, "import time\nprint('started')\ntime.sleep(1000)")
    with start("-u", script, python=warm.python()) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(number)
        # This waits for the end of the output, which comes only when the script has gone too.
        assert finish(process, timeout=30).returncode == -number
