"""torchdiffeq's adaptive methods, a few steps at a time."""

from functools import partial

import numpy as np
import torch
from torchdiffeq import odeint

from flowsim.solvers.base import Field, HostStep, Problem, Stepper, Trial
from flowsim.support.arrays import Array, is_on_host

_SEGMENT_STEPS = 3.5  # torchdiffeq reveals its next step size only by taking that step
_MAX_STEPS = 200  # attempts in one segment


class _SegmentFailed(Exception):
    """The state is not finite, the step size underflowed, or `_MAX_STEPS` were attempted."""


class _Equation:
    """A field in the form that torchdiffeq expects: one problem, on tensors, with callbacks."""

    def __init__(self, field: Field, start: Array) -> None:
        self._field = field
        self._is_on_host = is_on_host(start)
        self.evaluations = 0
        self.rejected_steps = 0
        self.step_sizes: list[float] = []

    def from_tensor(self, y: torch.Tensor) -> Array:
        return y.numpy() if self._is_on_host else y

    def __call__(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        self.evaluations += 1
        return torch.as_tensor(self._field(np.array([float(t)]), self.from_tensor(y)))

    def callback_step(self, t: torch.Tensor, y: torch.Tensor, h: torch.Tensor) -> None:
        """Detect failure before each attempt. `python -O` removes torchdiffeq's own assertions."""
        attempt_count = len(self.step_sizes) + self.rejected_steps
        if attempt_count >= _MAX_STEPS or not (t + h > t and torch.isfinite(y).all()):
            raise _SegmentFailed

    def callback_accept_step(self, t: torch.Tensor, y: torch.Tensor, h: torch.Tensor) -> None:
        self.step_sizes.append(float(h))

    def callback_reject_step(self, t: torch.Tensor, y: torch.Tensor, h: torch.Tensor) -> None:
        self.rejected_steps += 1


class Torchdiffeq(Stepper):
    is_batched = False  # a batch would share one step size

    def __init__(self, method: str, order: int, tolerance_factor: float) -> None:
        """`tolerance_factor` is the local tolerance of `method` over the global one."""
        self._method = method
        self.order = order
        self._tolerance_factor = tolerance_factor

    def get_local_tolerance(self, global_tolerance: np.ndarray) -> np.ndarray:
        return self._tolerance_factor * global_tolerance

    def step(self, problem: Problem, state: None, h: np.ndarray) -> Trial:
        y = problem.y
        end_time = min(problem.t[0] + _SEGMENT_STEPS * h[0], problem.end_time[0])
        equation = _Equation(problem.field, y)
        start = torch.as_tensor(y)
        times = torch.tensor([problem.t[0], end_time], dtype=torch.float64, device=start.device)

        def compute_error_ratio(error: torch.Tensor) -> torch.Tensor:
            error_norm = problem.norm(equation.from_tensor(error), y)
            return times.new_tensor(error_norm[0] / problem.local_tolerance[0])

        # With `step_t` the last step ends exactly at `end_time`, with no interpolation.
        options = {"norm": compute_error_ratio, "first_step": h[0], "step_t": times[1:]}
        try:
            with torch.no_grad():
                solution = odeint(
                    equation, start, times, rtol=0, atol=1, method=self._method, options=options
                )
        except _SegmentFailed:
            return Trial(y, np.array([np.nan]), equation.evaluations)
        step_sizes = equation.step_sizes
        return Trial(
            equation.from_tensor(solution[-1]),
            np.zeros(1),
            equation.evaluations,
            sampling_interval=1,
            host_step=HostStep(
                end_time, max(step_sizes[-2:]), len(step_sizes), equation.rejected_steps
            ),
        )


dopri5 = partial(Torchdiffeq, "dopri5", order=5, tolerance_factor=0.06)
dopri8 = partial(Torchdiffeq, "dopri8", order=8, tolerance_factor=0.06)
bosh3 = partial(Torchdiffeq, "bosh3", order=3, tolerance_factor=0.06)
# Its two solutions are so close that their difference is far below the error of either.
fehlberg2 = partial(Torchdiffeq, "fehlberg2", order=2, tolerance_factor=0.004)
adaptive_heun = partial(Torchdiffeq, "adaptive_heun", order=2, tolerance_factor=0.5)
