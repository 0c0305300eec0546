import hypothesis
import pytest

pytest_plugins = ["pytester"]
pytest.register_assert_rewrite("tests.contract.wires", "tests.multiproc.support", "tests.multiproc.sweep")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
hypothesis.settings.load_profile("seeded")
