"""The pytest plugin, judged by what a user's pytest prints."""

import xml.etree.ElementTree as ElementTree

import pytest

# A user's test file, with every way in which a marked test can end.
SUITE = """
import os, signal, time, warnings
import pytest, torch, torch.distributed as dist

@pytest.fixture(scope="module")
def total(rank):
    value = torch.tensor(rank + 1.0)
    dist.all_reduce(value)
    return value.item()

@pytest.fixture
def broken(rank):
    assert rank == 0

@pytest.mark.ranks([2, 3])
@pytest.mark.parametrize("factor", [1, 2])
def test_sizes(factor, total, world_size):
    assert dist.get_world_size() == world_size
    assert total == world_size * (world_size + 1) / 2

@pytest.mark.ranks(2)
class TestInClass:
    def test_directories(self, rank, tmp_path, shared_tmp_path, capsys, record_property):
        (tmp_path / "own").mkdir()
        (shared_tmp_path / str(rank)).touch()
        dist.barrier()
        assert sorted(os.listdir(shared_tmp_path)) == ["0", "1"]
        print("mine")
        assert capsys.readouterr().out == "mine\\n"
        record_property("measured", 3)
        warnings.warn("from a rank")

@pytest.mark.ranks(2, timeout=200)
def test_fails(rank):
    print(f"hello from {rank}")
    assert [rank, 5] == [0, 5]
    dist.barrier()

@pytest.mark.ranks(2, timeout=2)
def test_hangs(rank):
    if rank:
        time.sleep(100)
    dist.barrier()

@pytest.mark.ranks(2)
def test_segfaults(rank):
    if rank:
        os.kill(os.getpid(), signal.SIGSEGV)
    dist.barrier()

@pytest.mark.ranks(2)
def test_fixture_fails(broken):
    dist.barrier()

@pytest.mark.ranks(2)
def test_subtest_fails(rank, subtests):
    with subtests.test():
        assert rank == 0

@pytest.mark.ranks(2)
@pytest.mark.timeout(2)
def test_times_out():
    time.sleep(100)

@pytest.mark.ranks(2, timeout=200)
def test_skips(rank):
    if rank:
        pytest.skip("not today")
    dist.barrier()

@pytest.mark.skip
@pytest.mark.ranks(2)
def test_marked_skip():
    assert False

@pytest.mark.ranks(2)
@pytest.mark.xfail(strict=True, raises=KeyError)
@pytest.mark.parametrize("kind", [KeyError, ValueError, None])
def test_xfail(kind, rank):
    if rank and kind:
        raise kind

@pytest.mark.ranks(2)
@pytest.mark.inject("oom@forward:rank=1")
def test_injected(rank):
    try:
        torch.nn.Linear(1, 1)(torch.ones(1))
    except torch.OutOfMemoryError:
        assert rank == 1
    else:
        assert rank == 0

@pytest.mark.ranks(2)
@pytest.mark.inject("oom@forward")
def test_never_fires():
    pass

@pytest.mark.inject("oom@forward")
def test_inject_alone():
    pass

@pytest.mark.ranks("two")
def test_bad_marker():
    pass

def test_fixture_alone(rank):
    pass

def test_plain():
    assert not dist.is_initialized()

@pytest.mark.ranks(2)
def test_last(world_size):
    assert world_size == 2
"""

# The tests of the suite that fail, each with what its failure in the JUnit report must say.
TEXTS_BY_FAILED_TEST = {
    "test_fails": [
        "assert [1, 5] == [0, 5]",
        "At index 0 diff: 1 != 0",
        "rank 1 failed",
        "rank 0 was stopped at",
    ],
    "test_hangs": ["ranks 0-1 hung: no result after 2.0 s", "time.sleep(100)", "dist.barrier()"],
    "test_segfaults": ["rank 1 killed by SIGSEGV", "os.kill("],
    "test_fixture_fails": ["rank 1 failed in setup", "assert 1 == 0"],
    "test_subtest_fails": ["assert 1 == 0"],
    "test_times_out": ["Timeout"],
    "test_xfail[ValueError]": ["ValueError"],
    "test_xfail[None]": ["XPASS(strict)"],
    "test_never_fires": ["never fired on rank 1"],
    "test_inject_alone": ["needs @pytest.mark.ranks"],
    "test_bad_marker": ["ranks must be a whole number"],
}


@pytest.mark.parametrize(
    "options", [pytest.param([], marks=pytest.mark.slow), ["-n2"]], ids=["plain", "xdist"]
)
def test_a_whole_suite(options, pytester):
    pytester.makepyfile(test_suite=SUITE)
    result = pytester.runpytest_subprocess(
        "--junitxml=report.xml", "-rsf", "-ojunit_family=xunit1", *options, timeout=150
    )
    result.assert_outcomes(passed=8, failed=11, skipped=2, xfailed=1, errors=1, warnings=1)
    junit_report = ElementTree.parse(pytester.path / "report.xml")
    cases = {case.get("name"): case for case in junit_report.iter("testcase")}
    assert {"test_sizes[2ranks-1]", "test_sizes[3ranks-2]"} <= cases.keys()
    assert cases["test_directories"].find("properties/property").get("value") == "3"
    for name, texts in TEXTS_BY_FAILED_TEST.items():
        for text in texts:
            assert text in cases[name].find("failure").text
    result.stdout.fnmatch_lines(
        ["*Captured stdout rank 1*", "hello from 1", "*UserWarning: from a rank"]
    )
    result.stdout.fnmatch_lines(["SKIPPED * test_suite.py:*: not today"])


@pytest.mark.slow
def test_selecting_stopping_and_not_capturing(pytester):
    pytester.makepyfile(test_suite=SUITE)
    result = pytester.runpytest_subprocess("-k", "test_fails or test_last", "-x", "-s", timeout=100)
    counts = result.parseoutcomes()
    assert counts["failed"] == 1
    assert "passed" not in counts
    result.stdout.fnmatch_lines_random(["*[[]rank 0] hello from 0", "*[[]rank 1] hello from 1"])


@pytest.mark.slow
def test_coverage_counts_every_rank(pytester):
    pytester.makepyfile(
        product="""
        def name(rank):
            if rank:
                return "other"
            return "first"
        """,
        test_it="""
        import pytest, product

        @pytest.mark.ranks(2)
        def test_it(rank):
            assert product.name(rank)
        """,
    )
    result = pytester.runpytest_subprocess("--cov=product", timeout=100)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["product.py * 4 * 0 * 100%"])


def test_a_suite_without_the_marker_pays_nothing(pytester):
    pytester.makepyfile(
        """
        import os, sys, pytest

        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("collsafe")
            assert "torch" not in sys.modules
            with pytest.raises(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.slow
def test_a_log_handler_made_during_collection_writes_to_the_ranks_output(pytester):
    pytester.makepyfile(
        """
        import logging, pytest

        log = logging.getLogger("library")
        log.addHandler(logging.StreamHandler())
        log.propagate = False

        @pytest.mark.ranks(2)
        def test_logs(rank):
            log.warning("from %s", f"rank {rank}")
        """
    )
    result = pytester.runpytest_subprocess("-rP")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*Captured stdout rank 1*", "from rank 1"])
    result.stdout.no_fnmatch_line("*Logging error*")
