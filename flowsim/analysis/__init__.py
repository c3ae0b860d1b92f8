"""Tables of a run, and the analysis of weights that were trained anywhere."""
