"""Cox regression in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcox.core.likelihood import cox_loss as cox_loss
    from jaxcox.core.likelihood import neg_log_partial_likelihood as neg_log_partial_likelihood
    from jaxcox.core.risk import RiskSets as RiskSets
    from jaxcox.core.risk import risk_sets as risk_sets
    from jaxcox.core.scans import logcumsumexp as logcumsumexp
    from jaxcox.core.solver import Solution as Solution
    from jaxcox.core.solver import robust_cov as robust_cov
    from jaxcox.core.solver import solve as solve
    from jaxcox.data.outcome import Surv as Surv
    from jaxcox.errors import ConvergenceWarning as ConvergenceWarning
    from jaxcox.errors import DataWarning as DataWarning
    from jaxcox.models.cox import fit as fit
    from jaxcox.models.result import CoxFit as CoxFit
    from jaxcox.simulation import simulate as simulate
    from jaxcox.times import rank_times as rank_times

__version__ = "0.1.0"

# Names resolve on first use, so that someone who wants only the loss never imports pandas.
_MODULES = {
    "cox_loss": "core.likelihood",
    "neg_log_partial_likelihood": "core.likelihood",
    "RiskSets": "core.risk",
    "risk_sets": "core.risk",
    "logcumsumexp": "core.scans",
    "Solution": "core.solver",
    "robust_cov": "core.solver",
    "solve": "core.solver",
    "Surv": "data.outcome",
    "ConvergenceWarning": "errors",
    "DataWarning": "errors",
    "fit": "models.cox",
    "CoxFit": "models.result",
    "simulate": "simulation",
    "rank_times": "times",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxcox' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"jaxcox.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
