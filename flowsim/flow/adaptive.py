"""Adam, AdamW and Muon as dynamics."""

from flowsim.flow.descent import Descent
from flowsim.solvers import optimizers


class Adam(Descent):
    default_rate = 1e-3
    is_linear = False
    rotates_vanishing_neurons = True  # its updates on the penalty overshoot zero

    def optimizer(self) -> optimizers.Optimizer:
        return optimizers.Adam(self.rate, weight_decay=self.settings.weight_decay - self.penalty)


class AdamW(Adam):
    is_decoupled = True

    @property
    def rotates_vanishing_neurons(self) -> bool:  # type: ignore[override]
        """Only if the momentum outlasts the neuron, with 1 − ηλ near β₁ = 0.9 or below."""
        return self.rate * self.settings.weight_decay > 0.09


class Muon(Descent):
    default_rate = 1e-3
    is_linear = False
    is_decoupled = True

    def optimizer(self) -> optimizers.Optimizer:
        return optimizers.Muon(self.rate, weight_decay=self.settings.weight_decay)
