"""The GPU's versions of some local functions: cuBLAS products and fused kernels.

The plain array version of each is its specification, and `selfcheck` holds it to that before a run starts.
"""
