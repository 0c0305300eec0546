"""The manual says what the code and the tests say, and builds as a site."""

import fnmatch
import importlib
import json
import re
from pathlib import Path

import pytest

from tools import api_reference

from .multiproc.support import run

ROOT = Path(__file__).parent.parent


def test_the_reference_is_that_of_the_docstrings():
    assert api_reference.PAGE.read_text() == api_reference.page(), (
        "run python -m tools.api_reference"
    )


def test_the_site_builds_with_no_warning_and_can_be_searched(tmp_path):
    """MkDocs warns of a link to a missing file or heading, and of a page outside the navigation."""
    pytest.importorskip("mkdocs")
    result = run("-m", "mkdocs", "build", "--site-dir", tmp_path, cwd=ROOT)
    assert result.returncode == 0 and "WARNING" not in result.stderr, result.stderr
    entries = json.loads((tmp_path / "search/search_index.json").read_text())["docs"]
    locations = {entry["location"] for entry in entries}
    assert {"index.html", "docs/api.html#check_replicas"} <= locations


def test_the_readme_links_to_every_page():
    table = (ROOT / "README.md").read_text().partition("## Manual")[2]
    linked = set(re.findall(r"\(docs/([\w-]+\.md)\)", table))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


@pytest.mark.parametrize(
    ("page", "scripts"),
    [
        ("quickstart.md", ["with_trainer.py"]),
        ("own-loop.md", ["with_steps.py", "own_loop.py", "own_loop.py"]),
    ],
)
def test_a_tutorials_changes_lead_to_examples_that_the_tests_run(page, scripts):
    """``scripts`` has, for each diff on the page, the example that holds its result."""
    diffs = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs" / page).read_text())
    for diff, script in zip(diffs, scripts, strict=True):
        shown = {line[1:].strip() for line in diff.splitlines() if not line.startswith("-")}
        source = (ROOT / "examples" / script).read_text()
        assert shown <= {line.strip() for line in source.splitlines()}


def cases_of(module_name, *test_names):
    """The values of the first parameter of these tests."""
    module = importlib.import_module(f"tests.multiproc.{module_name}")
    cases = set()
    for test_name in test_names:
        for mark in getattr(module, test_name).pytestmark:
            if mark.name == "parametrize":
                cases.update(case if isinstance(case, str) else case[0] for case in mark.args[1])
    return cases


def names_of_tested_stacks():
    """Every stack on which the tests skip a step, named as in the support table."""
    from .multiproc.stacks import STACKS

    trainers = {
        "trainer": cases_of(
            "test_trainer_stacks",
            "test_a_skipped_window_leaves_no_trace_and_a_resume_starts_after_it",
        ),
        "lightning": cases_of(
            "test_guard_lightning", "test_nor_does_one_that_fails_at_a_collective"
        ),
        "trl": cases_of(
            "test_guard_trl",
            "test_trl_skips_a_failure_in_backward",
            "test_an_online_trainer_skips_a_window",
        ),
    }
    names = set(STACKS)
    for trainer, cases in trainers.items():
        names.update(f"{trainer}_{case}" for case in cases)
    return names


def rows_of_the_support_table():
    page = (ROOT / "docs/support.md").read_text()
    section = page.partition("## Training stacks")[2].partition("\n## ")[0]
    _header, *rows = [line for line in section.splitlines() if line.startswith("| ")]
    return [row.strip("|").split("|") for row in rows]


def test_the_support_table_claims_what_the_sweep_covers_and_no_more():
    pytest.importorskip("trl")
    pytest.importorskip("lightning")
    tested = names_of_tested_stacks()
    tox_ini = (ROOT / "tox.ini").read_text()
    claimed = set()
    for stack, cases, what_was_run in rows_of_the_support_table():
        patterns = re.findall(r"`(.*?)`", cases)
        assert patterns, f"{stack} names no case"
        for pattern in patterns:
            matches = fnmatch.filter(tested, pattern)
            assert matches, f"{stack} claims {pattern}, which no test has"
            claimed.update(matches)
        for version in re.findall(r"\d+\.[\d.]*\d", stack + what_was_run):
            assert f"=={version}" in tox_ini, f"{stack} claims {version}, which tox never installs"
    assert claimed == tested
