"""The two-layer network as an experiment: its settings, its runs, and its jobs for the engine."""
