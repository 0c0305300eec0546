"""The ``sampled`` mark: by default, run only enough of a grid to try every value once.

A test with several ``parametrize`` marks has a case for each combination of their values. With
``@pytest.mark.sampled``, the default tests take a few of these, such that each value of each mark
is in at least one. The others are marked ``slow``, so ``tox -e slow`` runs them. With
``@pytest.mark.sampled(pairs=True)``, any two values meet in at least one case. With
``@pytest.mark.sampled(keep=2)``, only two cases are taken, which suits variations of one behaviour.

The choice depends only on the ids of the cases, so it is the same in every run and every worker.
"""

import collections
import itertools
import math
import random

import pytest


def mark_the_rest_slow(items):
    grids = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            grids[item.path, item.originalname].append(item)

    for (_, name), cases in grids.items():
        options = cases[0].get_closest_marker("sampled").kwargs
        # pytest has no public way to tell which part of an id comes from which mark.
        rows = [tuple(case.callspec._idlist) for case in cases]
        chosen = choose(rows, seed=name, **options)
        for case, row in zip(cases, rows, strict=True):
            if row not in chosen:
                case.add_marker(pytest.mark.slow)


def choose(rows, seed, pairs=False, keep=math.inf):
    """A few of ``rows`` that hold every value of every column, or every pair of such values.

    If that takes more than ``keep`` rows, it stops at those that hold the most.
    """

    def covered_by(row):
        return set(itertools.combinations(enumerate(row), min(2 if pairs else 1, len(row))))

    candidates = random.Random(seed).sample(rows, len(rows))
    missing = set().union(*map(covered_by, rows))
    chosen = set()
    while missing and len(chosen) < keep:
        best = max(candidates, key=lambda row: len(covered_by(row) & missing))
        chosen.add(best)
        missing -= covered_by(best)
    return chosen
