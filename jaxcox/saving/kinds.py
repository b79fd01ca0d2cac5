"""Every class that a file may hold, by its tag there, and what it holds without the rows.

Tags and the names of fields are the file format. To change one, raise `FORMAT_VERSION` and convert
the older manifest when it is read; the files in `tests/saved` must keep opening.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    path: str  # of the class
    kept: str | None = None  # without rows: these fields and cached properties; None: all fields
    emptied: str = ""  # without rows these are None, and the model does without them
    unused: str = ""  # needed for fitting alone, so always None


_ROWS = ""  # nothing is kept
_LIKELIHOOD = "ties robust notes _variance _design _solution _cov _reference"
_COX = f"{_LIKELIHOOD} penalty _sample _null _origin _baseline _tail"
_EFFECTS = "_smooths _strengths _tests _doubt"

KINDS = {
    # Results
    "cox": Kind("models.result.CoxFit", f"{_COX} _shown_profile", "_root"),
    "smooth_cox": Kind("models.splines.smooth.SmoothFit", f"{_COX} {_EFFECTS} _curves", "_root"),
    "fine_gray": Kind("models.states.fine_gray.FineGrayFit", f"{_COX} cause n_competing", "_root"),
    "varying_cox": Kind(
        "models.splines.varying_result.VaryingFit",
        f"{_LIKELIHOOD} {_EFFECTS} _labels _layout _centre _null _baseline _tail",
    ),
    "multi_state": Kind(
        "models.states.result.MultiStateFit",
        f"{_LIKELIHOOD} _layout _transitions _null _origins _jumps _counted_jumps _entry "
        "_ends _tail",
    ),
    "discrete": Kind(
        "models.discrete.result.DiscreteFit",
        f"{_LIKELIHOOD} link penalty _tally _baseline_only _centre _alpha",
        "_joint_cov",
    ),
    "classifier": Kind(
        "models.discrete.result.ClassifierFit",
        "classifier dummies loglik notes _design _tally",
        "_x",
    ),
    "cumulative": Kind("models.cumulative.result.CumulativeFit"),
    "path": Kind(
        "models.path.result.CoxPath",
        "ties notes _lambdas _solution _sd _settings _validation _design _best",
    ),
    "path_fit": Kind(
        "models.path.result.PathFit",
        "lam l1_ratio penalised loglik ties notes _coef _design _origin _baseline _tail",
    ),
    "network": Kind(
        "neural.result.NetworkFit",
        "ties best_epoch notes _module _centre _scale _losses _scored_rows _facts _design "
        "_baseline _tail",
    ),
    "kaplan_meier": Kind(
        "models.kaplan_meier.KaplanMeier",
        "source index times kept level interval tail precision _design _robust _sizes "
        "_shown_log_rank _reference _tail _medians",
        unused="references",
    ),
    # How new rows become columns
    "encoder": Kind("data.encoder.Encoder"),
    "expression": Kind("data.expressions.Expression"),
    "factor": Kind("data.encoding.Factor", unused="contrasts"),
    "term": Kind("data.encoding.Term"),
    "special": Kind("data.formula.Special"),
    "strata": Kind("data.encoding.Strata"),
    # Estimates
    "solution": Kind("core.solver.Solution"),
    "path_solution": Kind("core.path.PathSolution"),
    "path_settings": Kind("models.path.fitter.Settings"),
    "validation": Kind("models.path.folds.Validation"),
    "reference": Kind("inference.hypotheses.Reference"),
    "ridge": Kind("models.penalties.Ridge"),
    "firth": Kind("models.penalties.Firth"),
    "smooth": Kind("inference.reml.Smooth"),
    "smooth_curve": Kind("models.splines.smooth._Curve"),
    "effect_layout": Kind("core.splines.Layout"),
    "time_scale": Kind("core.splines.Scale"),
    "spline": Kind("core.splines.Spline"),
    "steps": Kind("core.splines.Steps"),
    "transition_layout": Kind("models.states.stack.Layout"),
    "tally": Kind("models.discrete.result.Tally"),
    "jumps": Kind("inference.chains.Jumps"),
    "step_curves": Kind("inference.step_curves.StepCurves"),
    "step_curve": Kind("inference.step_curves.StepCurve"),
    # Differences of sums over neighbouring risk sets would give single subjects away.
    "baseline": Kind("inference.hazards.Baseline", "times bounds ends log_hazard", "means"),
    "cumulative_inference": Kind(
        "core.cumulative_inference.Inference", "cumulative slopes coef cov robust_cov statistics"
    ),
    "cumulative_replicates": Kind("core.cumulative_inference.Resampled", "replicates"),
    # Rows
    "design": Kind(
        "data.design.Design",
        "description encoder follow_up span cluster id dropped absent n n_events",
    ),
    "follow_up": Kind("data.design.FollowUp", "in_days precision"),
    "groups": Kind("data.design.Groups", "name size"),
    "sample": Kind("models.sample.Sample", "problem ties"),
    "problem": Kind("core.solver.Problem", "penalty"),
    "risk_sets": Kind("core.risk.RiskSets", _ROWS),
    "track": Kind("core.ranges.Track", _ROWS),
    "carried": Kind("core.risk.Carried", _ROWS),
    "carrying": Kind("models.states.carrying.Carrying", _ROWS),
    "spans": Kind("inference.product_limit.Spans", _ROWS),
    "stack": Kind("models.states.stack.Stack", _ROWS),
    "blocks": Kind("core.blocks.Blocks", _ROWS),
    "interpolated": Kind("models.splines.interpolation.Interpolated", _ROWS),
    "parts": Kind("models.splines.parts.Parts", _ROWS),
    "event_times": Kind("models.requests.EventTimes", _ROWS),
}
