"""Golden packs: everything that a step computes, for checking another stack against."""

from mpar.golden.dump import Dump, Reference

__all__ = ["Dump", "Reference"]
