"""Cox models whose log hazard is a neural network."""

from jaxcox.neural.fitting import fit_network
from jaxcox.neural.network import MLP, forward
from jaxcox.neural.result import NetworkFit

__all__ = ["MLP", "NetworkFit", "fit_network", "forward"]
