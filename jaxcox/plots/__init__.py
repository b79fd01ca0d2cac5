"""Figures of plain arrays and frames. They need matplotlib: `pip install "jaxcox[plot]"`."""
