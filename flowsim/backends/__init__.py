"""Device-specific implementations of the array code's inner loops."""
