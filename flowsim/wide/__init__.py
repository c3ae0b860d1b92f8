"""The model of a wide network, which docs/wide-model.md derives. It is a heuristic, not a theorem.

blocks → clocks (when a class's residual vanishes) → energies (the other neurons at those clocks)
→ prediction (ν with its interval). `check` compares the model with a run, neuron by neuron.
`sampling` and `balancing` use the blocks and clocks to select weighted neurons for a simulation.
"""
