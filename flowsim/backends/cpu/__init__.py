"""Numba kernels. No other package imports Numba, and `parameters` is importable without it."""
