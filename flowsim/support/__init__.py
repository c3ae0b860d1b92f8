"""Errors, arrays, times, threads, safe output and the machine's limits. No mathematics."""
