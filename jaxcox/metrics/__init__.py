"""How well any model's predictions match the outcomes."""

from jaxcox.metrics.ranking import Concordance, concordance

__all__ = ["Concordance", "concordance"]
