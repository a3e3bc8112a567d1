"""mpar: the reference implementation of hybrid-parallel transformer training."""

__version__ = "0.1.0"
