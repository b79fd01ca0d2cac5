"""What can be shown about the GPU path without a GPU."""

import re

import jax
import numpy as np
import pytest

import jaxcox
from jaxcox.core import scans
from tests.support import brute_force, random_case

ROWS = 50_021


def everything(X, time, event, start, strata):
    risk = jaxcox.risk_sets(time, event, start=start, strata=strata)
    solution = jaxcox.solve(X, risk)
    gradient = jax.grad(jaxcox.neg_log_partial_likelihood)(X[:, 0], risk)
    return solution, jaxcox.robust_cov(solution, X, risk), gradient, jaxcox.logcumsumexp(gradient)


def loop_bounds(text):
    """The integer constants in the condition of each loop."""
    conditions = re.findall(r"stablehlo\.while.*?cond \{(.*?)\} do \{", text, re.DOTALL)
    found = (re.findall(r"dense<(\d+)> : tensor<i\d+>", condition) for condition in conditions)
    return [int(bound) for bounds in found for bound in bounds]


@pytest.mark.parametrize("late", [False, True])
def test_no_loop_has_a_step_per_row_on_cuda(late):
    column = jax.ShapeDtypeStruct((ROWS,), np.float32)
    X = jax.ShapeDtypeStruct((ROWS, 5), np.float32)
    traced = jax.jit(everything).trace(X, column, column, column if late else None, column)
    cuda, cpu = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "cpu"))
    assert max(loop_bounds(cpu)) > ROWS / 10  # the check does see such loops
    assert max(loop_bounds(cuda)) < ROWS / 400
    products = re.findall(r"stablehlo\.dot_general.*", cuda)
    assert products
    assert all("HIGHEST" in product for product in products)


@pytest.mark.parametrize("late", [False, True])
def test_the_parallel_scan_gives_the_same_fit(x64, monkeypatch, late):
    case = random_case(0, late=late, strata=3)
    case.weights[:] = 1
    inputs = case.X, case.time, case.event, case.start, case.strata
    expected = jax.jit(everything)(*inputs)
    monkeypatch.setattr(scans, "sequential_scan", scans.parallel_scan)
    jax.clear_caches()
    try:
        found = jax.jit(everything)(*inputs)
    finally:
        jax.clear_caches()
    assert found[0].loglik == pytest.approx(
        -brute_force(case.X @ np.array(found[0].coef), case), rel=1e-11
    )
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)
