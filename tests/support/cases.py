import pytest


def mostly_long(cases, *quick):
    """Parameters of which `make test` runs only the `quick`, and `make test-long` the others."""
    return [pytest.param(*case, marks=[pytest.mark.long] * (case not in quick)) for case in cases]
