"""`make test` takes a sample of a long list of cases, and `make test-all` takes the rest too."""

import pytest


def cases(names, long):
    """For `parametrize`. Those in `long` are marked so."""
    assert set(long) <= set(names)
    return [pytest.param(name, marks=[pytest.mark.long] * (name in long)) for name in names]


def needed(request, runs, long):
    """For a fixture that serves both tiers: the `runs` of those that pytest has selected, and all of one rank."""
    users = [item for item in request.session.items if item.module is request.module]
    tiers = {bool(item.get_closest_marker("long")) for item in users if request.fixturename in item.fixturenames}
    return {name: run for name, run in runs.items() if (name in long) in tiers or run["ranks"] == 1}
