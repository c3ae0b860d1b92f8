"""The gradient flow from −ln L = 300 to t = ∞, for homogeneous logits without weight decay.

`multirate` integrates it by macro steps, in which the `partition`'s fast neurons take several micro
steps of the `field`. `bounds` shows when the other neurons have frozen. `limit` then follows the
growing neurons to a maximum of the margin, which `optimality` tests.
"""
