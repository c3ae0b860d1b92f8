"""Dispatch from the `kind` of a stored run to its experiment."""
