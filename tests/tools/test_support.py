import pytest

from tests.support.runs import run_all


def test_a_run_that_crashes_fails_only_the_tests_that_look_at_it(tmp_path, base):
    run = base(ranks=2, max_steps=1)
    results = run_all(
        tmp_path, {"before": run, "bad": run | {"observer": "tests.support.observers:Crashes"}, "after": run}
    )
    assert results["before"].summary["loss"] == results["after"].summary["loss"]
    with pytest.raises(AssertionError, match=r"(?s)the run bad failed.*ZeroDivisionError"):
        results["bad"]
