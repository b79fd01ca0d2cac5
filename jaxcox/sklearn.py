"""The Cox model as a scikit-learn estimator. It needs `pip install "jaxcox[sklearn]"`."""

import sys
from itertools import islice
from numbers import Real
from traceback import walk_stack
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxcox.data.outcome import Surv
from jaxcox.inference.curves import Tail
from jaxcox.metrics.ranking import concordance
from jaxcox.models.cox import fit
from jaxcox.models.path.fit import fit_path


def _outcome(y: Any) -> Surv:
    if isinstance(y, Surv):  # scikit-learn matches rows by position, whatever their index
        return Surv(*(np.asarray(part) for part in (y.start, y.time, y.event) if part is not None))
    names = getattr(getattr(y, "dtype", None), "names", None) or ()
    if names in (("time", "event"), ("start", "time", "event")):  # `numpy.asarray` of a `Surv`
        return Surv(*(y[name] for name in names))
    flags = [name for name in names if y.dtype[name].kind == "b"]
    if len(names) != 2 or len(flags) != 1:
        raise TypeError(
            "`y` must be `jaxcox.Surv(time, event)`, or a structured array of a boolean event and "
            "a time, as scikit-survival's `Surv.from_arrays` makes."
        )
    return Surv(y[next(name for name in names if name not in flags)], y[flags[0]])


def _called_by(function: str, name: str, depth: int) -> Any:
    """The variable `name` of scikit-learn's `function`, if that is among the nearest callers.

    Two defaults of its selectors are wrong for a Cox model, and no tag or hook tells of them.
    """
    frames = (frame for frame, _ in islice(walk_stack(sys._getframe(2)), depth))
    return next((f.f_locals.get(name) for f in frames if f.f_code.co_name == function), None)


class CoxRegressor(BaseEstimator):
    """A Cox model with an optional elastic net. A higher prediction means an earlier event.

    `y` is a `jaxcox.Surv`, or scikit-survival's structured array of an event and a time.

    Args:
        alpha: The lambda of `fit_path`. With 0 and no `penalty_factor`, the model is `fit`'s.
        l1_ratio: From 0 for a ridge to 1 for the lasso.
        standardise: Whether the penalty acts on standardised columns.
        penalty_factor: As in `fit_path`.
        ties: "efron" or "breslow".

    Attributes:
        coef_: The coefficients, with 0 for an aliased column.
        feature_importances_: The size of each coefficient times its column's standard deviation.
            It is free of the columns' units, and scikit-learn's selectors go by it.
        unique_times_: The distinct times of the training rows.
        model_: The jaxcox fit, which has the summary and the survival curves.
    """

    feature_importances_: np.ndarray
    unique_times_: np.ndarray
    model_: Any

    def __init__(
        self,
        alpha: float = 0.0,
        *,
        l1_ratio: float = 1.0,
        standardise: bool = True,
        penalty_factor: Any = None,
        ties: str = "efron",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.standardise = standardise
        self.penalty_factor = penalty_factor
        self.ties = ties

    @property
    def penalty(self) -> str | None:
        """With "l1", `SelectFromModel` keeps the nonzero columns, and not those above the mean."""
        return None if self.alpha == 0 else "l1" if self.l1_ratio > 0 else "l2"

    @property
    def coef_(self) -> np.ndarray:
        # By default the selectors rank by `coef_`, and so by the columns' units. They turn to
        # `feature_importances_` only where that is absent.
        if _called_by("_get_feature_importances", "getter", 1) == "auto":
            raise AttributeError("coef_")
        check_is_fitted(self)
        return np.nan_to_num(self.model_.coef.to_numpy())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _covariates(self, X: Any, reset: bool) -> Any:
        """Rows that miss a value are refused, as in scikit-learn. A frame keeps its names."""
        matrix = validate_data(self, X, reset=reset, dtype=np.float64)
        names = getattr(self, "feature_names_in_", None)
        return matrix if names is None else pd.DataFrame(matrix, columns=names, copy=False)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        if not isinstance(self.alpha, Real) or not 0 <= self.alpha < np.inf:
            raise ValueError(f"`alpha` must be a number, 0 or more, not {self.alpha!r}.")
        arguments = _outcome(y), self._covariates(X, reset=True)
        weights = None if sample_weight is None else np.asarray(sample_weight)
        if self.alpha == 0 and self.penalty_factor is None:
            self.model_ = fit(*arguments, ties=self.ties, weights=weights)
        else:
            options = self.get_params()
            strength = options.pop("alpha")
            path = fit_path(
                *arguments, lambdas=strength, weights=weights, progress=False, **options
            )
            self.model_ = path.at(strength)
        design = self.model_._design
        self.unique_times_ = np.unique(design.follow_up.time).astype(float)
        columns, shares = np.asarray(arguments[1])[design.kept], design.case_weights
        variances = np.average((columns - np.average(columns, 0, shares)) ** 2, 0, shares)
        self.feature_importances_ = np.abs(self.coef_) * np.sqrt(variances)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The linear predictor, not centred."""
        if getattr(_called_by("_score", "self", 6), "_score_func", None) is r2_score:
            raise TypeError(
                "R squared, by which `RFECV` scores unless told otherwise, has no meaning for "
                "censored times. For the concordance, pass `scoring=CoxRegressor.score`."
            )
        check_is_fitted(self)
        return np.asarray(np.asarray(self._covariates(X, reset=False)) @ self.coef_)

    def predict_survival(self, X: Any, times: Any, *, tail: Tail = None) -> np.ndarray:
        """Survival probabilities, rows x times, as scikit-survival's Brier scores take them.

        Past the end of follow-up they are NaN, unless `tail` is given, as in `CoxFit.survival`.
        """
        check_is_fitted(self)
        curves = self.model_.survival(self._covariates(X, reset=False), times, tail=tail)
        return np.asarray(curves.estimate)

    def predict_survival_function(self, X: Any, return_array: bool = False) -> np.ndarray:
        """scikit-survival's step functions, or an array of their values at `unique_times_`."""
        check_is_fitted(self)
        values = self.predict_survival(X, self.unique_times_)
        return values if return_array else self._step_functions(values, 1.0)

    def predict_cumulative_hazard_function(self, X: Any, return_array: bool = False) -> np.ndarray:
        """As `predict_survival_function`."""
        check_is_fitted(self)
        curves = self.model_.survival(self._covariates(X, reset=False), self.unique_times_)
        values = np.asarray(curves.cumulative_hazard)
        return values if return_array else self._step_functions(values, 0.0)

    def _step_functions(self, values: np.ndarray, first: float) -> np.ndarray:
        from sksurv.functions import StepFunction

        times = self.unique_times_
        if times[0] > 0:  # before its first time a step function takes its first value
            times, values = np.append(0, times), np.insert(values, 0, first, axis=1)
        return np.array([StepFunction(times, row) for row in values], object)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Harrell's concordance."""
        weights = None if sample_weight is None else np.asarray(sample_weight)
        return float(concordance(_outcome(y), self.predict(X), weights=weights).estimate)
