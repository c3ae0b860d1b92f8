"""Whole steps as compiled loops for a CPU: each run takes several steps without the interpreter.

The loops combine the arithmetic of `backends.cpu` with the same `@elementwise` control functions
that the array code calls. The modules named `*_kernel` load Numba, so they are imported on demand.
"""
