"""Logits, losses and vector fields. Weights here have shape (runs, 3, order, width)."""
