"""Studies: grids of runs, the workers that compute them, and the directory that stores them."""

from flowsim.studies.sweeping import Outcome, sweep

__all__ = ["Outcome", "sweep"]
