"""The coverage of intervals: textbook ones from the core inside one `vmap`, and those of `fit`."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy.special import log_ndtr, ndtri
from matplotlib.figure import Figure

import jaxcox
from experiments import robust_coverage
from experiments.writing import markdown

METHODS = ("Wald", "sandwich", "percentiles")


def limits(config: dict[str, Any], key: jax.Array, size: Any, correlation: Any) -> jax.Array:
    """One data set's intervals for the first coefficient: methods x (lower, upper)."""
    rows, truth, level = config["rows"], jnp.array(config["coef"]), config["level"]
    keys, cluster = jax.random.split(key, 4), jnp.arange(rows) // size
    X = jax.random.normal(keys[0], (rows, len(truth)))
    X = X.at[:, 0].set(X[cluster, 0])
    shared, own = jax.random.normal(keys[1], (2, rows))
    luck = jnp.sqrt(correlation) * shared[cluster] + jnp.sqrt(1 - correlation) * own
    failure = -log_ndtr(luck) / jnp.exp(X @ truth)
    censoring = jax.random.exponential(keys[2], (rows,)) / config["censoring_rate"]
    # Continuous times have no ties, and Breslow's method has less to compute.
    risk = jaxcox.risk_sets(jnp.minimum(failure, censoring), failure < censoring, ties="breslow")

    fit = jaxcox.solve(X, risk)
    robust = jaxcox.robust_cov(fit, X, risk, cluster=cluster)
    se = jnp.sqrt(jnp.stack([fit.cov[0, 0], robust[0, 0]]))
    tails = jnp.array([1 - level, 1 + level]) / 2

    def replicate(key: jax.Array) -> jax.Array:
        drawn = jax.random.randint(key, (rows,), 0, rows // size)
        counts = jnp.zeros(rows).at[drawn].add(jnp.where(jnp.arange(rows) < rows // size, 1.0, 0))
        again = jaxcox.solve(X, risk, weights=counts[cluster], init=fit.coef)
        return jnp.where(again.converged, again.coef[0], jnp.nan)

    count = config["replicates"]
    draws = jnp.sort(jax.lax.map(replicate, jax.random.split(keys[3], count)))
    percentiles = jnp.interp((count + 1) * tails, jnp.arange(1.0, count + 1), draws)
    found = jnp.vstack([fit.coef[0] + jnp.outer(se, ndtri(tails)), percentiles])
    return jnp.where(fit.converged & jnp.isfinite(draws[-1]), found, jnp.nan)


def coverage(config: dict[str, Any]) -> pd.DataFrame:
    """A data set in which any fit failed is counted, and does not cover."""
    count, scenarios, truth = config["data_sets"], config["scenario"], config["coef"][0]
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(config["seed"]), len(scenarios) * count)
        settings = (
            np.repeat([s[k] for s in scenarios], count) for k in ("cluster_size", "correlation")
        )
        study = partial(limits, config)
        found = jaxcox.spread(lambda inputs: study(*inputs), (keys, *settings), chunk=count)
    lower, upper = np.moveaxis(
        np.asarray(found).reshape(len(scenarios), count, len(METHODS), 2), -1, 0
    )
    share = np.mean((lower <= truth) & (truth <= upper), axis=1).ravel()
    columns = {
        "coverage": share,
        "se": np.sqrt(share * (1 - share) / count),
        "mean width": np.nanmean(upper - lower, axis=1).ravel(),
        "failed": np.isnan(lower).sum(axis=1).ravel(),
    }
    labels = [[s["name"] for s in scenarios], METHODS]
    return pd.DataFrame(columns, pd.MultiIndex.from_product(labels, names=["data", "interval"]))


def draw(table: pd.DataFrame, config: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    panels = figure.subplots(1, len(config["scenario"]), sharey=True, squeeze=False)[0]
    for ax, name in zip(panels, table.index.unique("data"), strict=True):
        percent = 100 * table.loc[name]
        ax.axhline(100 * config["level"], color="#666666", linestyle="--", linewidth=1)
        ax.errorbar(METHODS, percent["coverage"], 1.96 * percent["se"], fmt="o", color="#0072B2")
        ax.set(title=name, xlim=(-0.5, len(METHODS) - 0.5))
        ax.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"Coverage of {100 * config['level']:g}% intervals (%)")
    figure.supxlabel(
        f"{config['data_sets']:,} data sets each; bars are ±1.96 standard errors", size=9
    )
    return figure


def run(config: dict[str, Any]) -> None:
    table = coverage(config)
    if jax.process_index() == 0:
        output = Path(config["output"])
        output.parent.mkdir(parents=True, exist_ok=True)
        draw(table, config).savefig(output, dpi=150)
        print("Textbook intervals from the core, with no allowance for few clusters:\n")
        print(f"{table.to_string(float_format='{:.3f}'.format)}\n\nThe figure is in {output}.")
    figures = robust_coverage.coverage(config)
    if jax.process_index() == 0:
        text = markdown(figures.map("{:.1%}".format))
        output.with_suffix(".md").write_text(f"{text}\n", encoding="utf-8")
        print(f"\nThe limits and tests that jaxcox reports:\n\n{text}")
