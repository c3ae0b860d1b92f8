"""Interactive HTML pages of runs and studies. Python computes every number; `assets/` draws."""
