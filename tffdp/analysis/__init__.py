"""Tables and plots that compare runs, from their logs alone. Nothing here imports TensorFlow."""

from tffdp.analysis.comparison import Comparison, compare
from tffdp.analysis.plots import PLOT_KINDS

__all__ = ["PLOT_KINDS", "Comparison", "compare"]
