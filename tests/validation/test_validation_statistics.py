import numpy as np
import pytest

from workbench.numerics import statistics
from workbench.numerics.statistics import BETTER, MATCHES, TOO_FEW, WORSE


@pytest.mark.parametrize(("correct", "total"), [(0, 10), (4, 10), (10, 10), (69, 164), (355, 541)])
def test_interval_of_a_share_equals_scipys(correct, total):
    expected = pytest.importorskip("scipy.stats").binomtest(correct, total).proportion_ci(method="wilson")
    assert statistics.wilson_interval(correct, total)[1:] == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize("count", [6, 11, 12, 41])
def test_interval_of_a_median_equals_scipys(count):
    values = np.random.default_rng(count).lognormal(size=count)
    expected = pytest.importorskip("scipy.stats").quantile_test(values).confidence_interval(0.95)
    assert statistics.median(list(values)) == (np.median(values), *expected)


def test_five_values_give_a_median_no_interval():
    assert statistics.median([3, 1, 2, 5, 4]) == (3, -np.inf, np.inf)


@pytest.mark.parametrize(("lost", "gained"), [(0, 1), (3, 3), (6, 0), (20, 9), (900, 1000)])
def test_mcnemar_equals_scipys_exact_test(lost, gained):
    expected = pytest.importorskip("scipy.stats").binomtest(lost, lost + gained).pvalue
    assert statistics.mcnemar(lost, gained) == pytest.approx(expected)


@pytest.mark.parametrize("lost", range(5))
def test_four_against_five_of_ten_is_too_few_however_they_overlap(lost):
    assert statistics.change_in_proportion(lost, lost + 1, 10).verdict() == TOO_FEW
    assert statistics.change_in_proportion(lost + 1, lost, 10).verdict() == TOO_FEW


@pytest.mark.parametrize(
    ("lost", "gained", "total", "verdict"),
    [
        (0, 0, 10, TOO_FEW),
        (5, 0, 10, TOO_FEW),
        (6, 0, 10, WORSE),
        (0, 6, 10, BETTER),
        (0, 0, 53, TOO_FEW),
        (0, 0, 54, MATCHES),
        (3, 2, 164, MATCHES),
        (20, 18, 164, TOO_FEW),
        (60, 10, 14042, MATCHES),  # real, but a third of a point
        (600, 100, 14042, WORSE),  # inside the margin, but real and not negligible
    ],
)
def test_verdicts(lost, gained, total, verdict):
    assert statistics.change_in_proportion(lost, gained, total).verdict() == verdict


@pytest.mark.parametrize("total", [10, 60, 164, 541])
def test_verdicts_are_seldom_wrong(total):
    draw = np.random.default_rng(0).multinomial

    def rate(lost, gained, *verdicts):
        trials = draw(total, [lost, gained, 1 - lost - gained], 1000).tolist()
        return np.mean([statistics.change_in_proportion(a, b, total).verdict() in verdicts for a, b, _ in trials])

    assert rate(0.1, 0.1, WORSE, BETTER) <= 0.055
    assert rate(0.08, 0.02, MATCHES) <= 0.05


def test_interval_of_a_mean_allows_for_neighbours_that_move_together():
    runs = np.random.default_rng(0).normal(size=(400, 100)).repeat(20, axis=1)
    assert np.mean([statistics.change_in_mean(run).real for run in runs]) < 0.08
    assert statistics.change_in_mean([0.0] * 19).verdict() == TOO_FEW
