"""Readers for the checkpoints and training logs that other tools write."""
