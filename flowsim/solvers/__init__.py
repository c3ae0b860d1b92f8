"""Time steppers, step-size control and optimizers. Nothing here depends on the network.

The first axis of every array is a batch of independent problems dy/dt = f(t, y). Times, step sizes
and stage counts are host arrays with one entry per problem, and y may be on a device.

A `Stepper` attempts a step, `controller` accepts or rejects it, `switching` selects the stepper,
and `integrator` combines the three.
"""
