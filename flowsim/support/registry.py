"""Every part that a setting can name. docs/extending.md shows how to add one of each.

A part is listed as "module:name" and imported on first use. So `flowsim --help` loads none of
them. A registry is looked up only from the layer of its parts or from a higher one.
"""

from pkgutil import resolve_name
from typing import Any

from flowsim.support.part_names import split_part_name


class Registry(dict[str, Any]):
    """Parts by name, each as "module:name" or as the object itself. A lookup ignores parameters."""

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and super().__contains__(split_part_name(name)[0])

    def __getitem__(self, name: str) -> Any:
        name = split_part_name(name)[0]
        if isinstance(part := super().__getitem__(name), str):
            part = self[name] = resolve_name(part)
        return part


EXPERIMENTS = Registry(
    network="flowsim.network.experiment:NetworkExperiment",
    transformer="flowsim.grokking.experiment:GrokExperiment",
)
DYNAMICS = Registry(
    flow="flowsim.flow.gradient_flow:GradientFlow",
    surrogate="flowsim.flow.surrogate:Surrogate",
    gd="flowsim.flow.descent:Descent",
    adam="flowsim.flow.adaptive:Adam",
    adamw="flowsim.flow.adaptive:AdamW",
    muon="flowsim.flow.adaptive:Muon",
)
SOLVERS = Registry(
    auto="flowsim.solvers.multistep:Multistep",
    **{
        name: f"flowsim.solvers.torchdiffeq:{name}"
        for name in ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
    },
)
MODEL_SETTINGS = ("architecture", "activation", "beta", "output_scale", "loss")  # they define L(θ)
ARCHITECTURES = Registry(
    additive="flowsim.models.architectures:Additive",
    bilinear="flowsim.models.architectures:Bilinear",
)
ACTIVATIONS = Registry(
    quadratic="flowsim.models.activations:Quadratic",
    relu="flowsim.models.activations:Relu",
    softplus="flowsim.models.activations:Softplus",
)
LOSSES = Registry(
    cross_entropy="flowsim.models.losses:CrossEntropy",
    squared="flowsim.models.losses:Squared",
)
OBSERVABLES = Registry(
    weights="flowsim.measures.observables:get_weights",
    layer_norms="flowsim.measures.observables:compute_layer_norms",
    alignment="flowsim.measures.observables:compute_alignment",
)
