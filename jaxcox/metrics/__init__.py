"""How well any model's predictions match the outcomes."""

from jaxcox.metrics.accuracy import AUC, Brier, auc, brier
from jaxcox.metrics.agreement import Calibration, calibration
from jaxcox.metrics.ranking import Concordance, concordance

__all__ = [
    "AUC",
    "Brier",
    "Calibration",
    "Concordance",
    "auc",
    "brier",
    "calibration",
    "concordance",
]
