"""The equations of training: each dynamics, with its tolerances and its termination rules.

Every function here works on a whole `engine.state.BatchState`. `asymptotic` continues the gradient
flow from −ln L = 300 to t = ∞. A stationary point is detected in `convergence`, and the limit by
`asymptotic.bounds.check_stopping_rule`.
"""
