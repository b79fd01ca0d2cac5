"""A scikit-learn classifier, bare or wrapped, fitted to the person-period table."""

import inspect
import warnings
from typing import Any

import numpy as np

from jaxcox.data.design import Design
from jaxcox.data.intervals import Intervals, Values
from jaxcox.errors import DataWarning, warn
from jaxcox.models.discrete.person_period import check_table
from jaxcox.models.discrete.result import classify, features


def _wrapped(classifier: Any) -> list[Any]:
    """The classifiers to which a pipeline, a search, a calibration or an ensemble hands on."""
    if hasattr(classifier, "steps"):
        return [classifier.steps[-1][1]]
    if hasattr(classifier, "estimators"):
        return [member for _, member in classifier.estimators if member != "drop"]
    inner = getattr(classifier, "estimator", None)
    return [] if inner is None else [inner]


def _is_linear(classifier: Any) -> bool:
    if inner := _wrapped(classifier):
        return all(map(_is_linear, inner))
    return any(c.__module__.startswith("sklearn.linear_model") for c in type(classifier).__mro__)


def _weight_keywords(classifier: Any) -> set[str]:
    """The keywords of `fit` by which weights reach every part without metadata routing, if any."""
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.feature_selection import RFE
    from sklearn.model_selection._search import BaseSearchCV
    from sklearn.utils.validation import has_fit_parameter

    own, inner = {"sample_weight"}, [_weight_keywords(part) for part in _wrapped(classifier)]
    if hasattr(classifier, "steps"):
        return {f"{classifier.steps[-1][0]}__{keyword}" for keyword in inner[0]}
    if isinstance(classifier, BaseSearchCV) or type(classifier) is RFE:
        return inner[0]
    if isinstance(classifier, CalibratedClassifierCV) and inner:
        return inner[0] and inner[0] | own
    if hasattr(classifier, "estimators"):
        return own if all(keywords == own for keywords in inner) else set()
    return own if has_fit_parameter(classifier, "sample_weight") else set()


def _can_route(classifier: Any) -> bool:
    """Whether scikit-learn's metadata routing can take weights to every part."""
    if not (inner := _wrapped(classifier)):
        return bool(_weight_keywords(classifier))
    parameters = inspect.signature(classifier.fit).parameters.values()
    return any(p.kind is p.VAR_KEYWORD for p in parameters) and all(map(_can_route, inner))


def _request_weights(classifier: Any) -> None:
    """Have each model within ask for weights, and each score. Transformers go without."""
    from sklearn.feature_selection import RFECV
    from sklearn.metrics import get_scorer
    from sklearn.utils.validation import has_fit_parameter

    for part in (classifier, *classifier.get_params().values()):
        if hasattr(part, "set_fit_request") and has_fit_parameter(part, "sample_weight"):
            part.set_fit_request(sample_weight=hasattr(part, "predict"))
        if hasattr(part, "set_score_request"):
            part.set_score_request(sample_weight=True)
        # Unlike a search, RFECV does not default to its model's own score.
        scoring = getattr(part, "scoring", None) or ("accuracy" if type(part) is RFECV else None)
        if isinstance(scoring, str) and _wrapped(part):
            part.scoring = get_scorer(scoring).set_score_request(sample_weight=True)


def _any_takes_weights(classifier: Any) -> bool:
    return bool(_weight_keywords(classifier)) or any(map(_any_takes_weights, _wrapped(classifier)))


def _thinned(shares: Values, number: np.ndarray) -> np.ndarray:
    """Whole rows in place of shares: within each interval, one whenever the shares add up to it."""
    kept, partly = shares == 1, np.flatnonzero(shares < 1)
    partly = partly[np.argsort(number[partly], kind="stable")]
    kept[partly] = np.diff(np.rint(np.cumsum(shares[partly])), prepend=0) > 0
    return kept


def fit_classifier(
    design: Design, x: np.ndarray, intervals: Intervals, classifier: Any, dummies: bool | None
) -> tuple[Any, bool, float]:
    """A fitted copy, whether it got dummies, and its log likelihood."""
    if isinstance(classifier, type) or not hasattr(classifier, "predict_proba"):
        raise TypeError(
            "`classifier` must be a scikit-learn classifier with `predict_proba`, such as "
            f"`HistGradientBoostingClassifier()`, not {classifier!r}."
        )
    from sklearn import clone, config_context

    classifier = clone(classifier, safe=False)
    dummies = _is_linear(classifier) if dummies is None else bool(dummies)
    keywords = _weight_keywords(classifier)
    if routed := not keywords and _can_route(classifier):
        keywords = {"sample_weight"}
    if not keywords and (design.weights is not None or design.counts is not None):
        raise ValueError(
            f"This `{type(classifier).__name__}` takes no `weights` or `counts`. Choose a "
            "classifier whose `fit` has `sample_weight`."
        )

    width = (len(intervals.cuts) - 1) * dummies
    check_table(intervals, 2 * len(design.encoder.names) + max(width, 1))
    row, number, event = intervals.expand()
    weights = design.case_weights[row] * intervals.shares(row, number)
    seen = slice(None) if keywords else _thinned(weights, number)
    options = dict.fromkeys(keywords, weights) if np.any(weights != 1) else {}
    if not keywords and np.any(weights != 1) and _any_takes_weights(classifier):
        warn(
            DataWarning(
                f"This `{type(classifier).__name__}` cannot pass `sample_weight` to all its parts. "
                "It gets whole rows in place of the shares of censored ones, so it differs a "
                "little from its parts alone."
            )
        )
    with config_context(enable_metadata_routing=routed), warnings.catch_warnings():
        if routed:
            _request_weights(classifier)
        # A calibration does not see that its pipeline gets the weights by another keyword.
        warnings.filterwarnings("ignore", "Since .* does not appear to accept sample_weight")
        classifier.fit(features(x[row[seen]], number[seen], width), event[seen], **options)
    hazard = classify(classifier, x, row, number, width)
    with np.errstate(divide="ignore"):
        loglik = weights @ np.log(np.where(event, hazard, 1 - hazard))
    return classifier, dummies, float(loglik)
