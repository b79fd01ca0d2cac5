"""Ranks were read as days, which gave a plausible hazard at the wrong time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcox
from jaxcox import rank_times
from tests.support import random_case

CASE = random_case(1)
ETA, DAYS = CASE.X[:, 0], 30 * CASE.time.astype(int)


def hazard(time, at):
    return jaxcox.baseline_hazard(ETA, jaxcox.risk_sets(time, CASE.event), at)


@pytest.mark.parametrize("function", [hazard, jax.jit(hazard)])
def test_the_baseline_takes_no_ranks(function):
    at = np.array([90, 200])
    ranks, at_ranks = rank_times(DAYS), rank_times(at)
    for pair in (
        (ranks, at),
        (jnp.asarray(ranks)[::-1], at / 1),
        (DAYS, at_ranks),
        (ranks, at_ranks),
    ):
        with pytest.raises(TypeError, match=r"holds ranks.*needs real times"):
            function(*pair)


@pytest.mark.parametrize("option", ["df", "nodes"])
def test_a_huge_basis_is_refused(option):
    with pytest.raises(ValueError, match=f"`{option}`"):
        jaxcox.time_basis(jaxcox.risk_sets(DAYS, CASE.event), **{option: 10**6})


def test_ranks_and_real_starts_are_refused():
    with pytest.raises(TypeError, match=r"rank_times\(time, start\)"):
        jaxcox.cox_loss(ETA, rank_times(DAYS), CASE.event, start=DAYS - 45)


def test_a_basis_on_ranks_knows_no_days():
    ranks = rank_times(DAYS)
    on_ranks, on_days = (jaxcox.risk_sets(time, CASE.event) for time in (ranks, DAYS))
    with pytest.raises(TypeError, match="needs real times"):
        jaxcox.time_basis(on_ranks, time="identity")
    basis = jaxcox.time_basis(on_ranks)
    with pytest.raises(TypeError, match="holds ranks"):
        basis.at(DAYS)
    failed = CASE.event == 1
    np.testing.assert_allclose(basis.at(ranks[failed]), jaxcox.time_basis(on_days).at(DAYS[failed]))
