"""Cox regression in JAX."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names resolve on first use, so that someone who wants only the loss never imports pandas.
_NAMES = {
    "core.concordance": ["concordance_index"],
    "core.discrete": ["discrete_loss"],
    "core.hazard": ["baseline_hazard"],
    "core.likelihood": ["cox_loss", "neg_log_partial_likelihood"],
    "core.path": ["PathSolution", "solve_path"],
    "core.risk": ["RiskSets", "risk_sets"],
    "core.scans": ["logcumsumexp"],
    "core.solver": ["Solution", "robust_cov", "solve"],
    "core.varying": ["TimeBasis", "solve_tv", "time_basis"],
    "data.episodes": ["episodes"],
    "data.outcome": ["Surv"],
    "data.split": ["split"],
    "devices": ["spread"],
    "errors": ["ConvergenceWarning", "DataWarning", "LoadError"],
    "models.anova": ["anova"],
    "models.cox": ["fit"],
    "models.cumulative.fit": ["fit_cumulative"],
    "models.discrete.fit": ["fit_discrete"],
    "models.states.fine_gray": ["fit_fine_gray"],
    "models.kaplan_meier": ["kaplan_meier"],
    "models.states.fit": ["fit_multistate"],
    "models.path.fit": ["fit_path"],
    "models.path.result": ["CoxPath"],
    "models.penalties": ["Firth", "Ridge"],
    "models.discrete.person_period": ["person_period"],
    "models.result": ["CoxFit"],
    "models.screen": ["screen"],
    "models.splines.smooth": ["SmoothFit"],
    "models.splines.varying_result": ["VaryingFit"],
    "saving": ["load"],
    "simulation": ["simulate"],
    "times": ["rank_times"],
}
_SUBMODULES = ["metrics", "neural", "plots", "sklearn"]
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"jaxcox.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxcox' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"jaxcox.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]
