"""The batched integration loop and its recorder. It takes and returns arrays only.

`state` defines a batch, `loop` advances and regroups batches, and `recorder` keeps their frames.
The equations come from a `System`, which `flowsim.flow` implements.
"""
