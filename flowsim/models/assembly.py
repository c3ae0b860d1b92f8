"""Building a network from the names and functions in the settings."""

from typing import Any

from flowsim.models.architectures import Architecture
from flowsim.models.compiled import CompiledNetwork
from flowsim.models.network import Network
from flowsim.models.user import UserActivation, UserFunction, UserLoss, UserNetwork
from flowsim.support.errors import InputError
from flowsim.support.part_names import parse_parameters
from flowsim.support.registry import ACTIVATIONS, ARCHITECTURES, LOSSES, Registry
from flowsim.support.user_values import UserValue


def assemble_network(settings: Any, may_compile: bool = True, **extra_values: Any) -> Network:
    """Return the network of `settings`, on the CPU kernels if they apply and it `may_compile`.

    Each part's constructor gets the parameters in the part's name, and those values of `settings`
    and `extra_values` that its `SETTINGS` lists.
    """
    values = vars(settings) | extra_values
    functions = {
        setting: UserFunction(setting, values[setting])
        for setting in ("activation", "architecture", "loss")
        if isinstance(values[setting], UserValue)
    }

    def build_part(registry: Registry, setting: str) -> Any:
        name = values[setting]
        part_type = registry[name]
        arguments = {key: values[key] for key in part_type.SETTINGS if key in values}
        parameters = parse_parameters(part_type, name)
        try:
            return part_type(**arguments, **parameters)
        except ValueError as error:
            raise InputError(f"{setting} {name}: {error}") from error

    if "architecture" in functions:
        architecture = Architecture()
    elif "activation" in functions:
        architecture = UserActivation(functions["activation"])
    else:
        values["activation"] = build_part(ACTIVATIONS, "activation")
        architecture = build_part(ARCHITECTURES, "architecture")
    loss = UserLoss(functions["loss"]) if "loss" in functions else build_part(LOSSES, "loss")
    parts = (settings.group.table, architecture, loss, settings.logit_scale)
    network = (UserNetwork if "architecture" in functions else Network)(*parts)
    network.functions = functions
    return CompiledNetwork(*parts) if may_compile and CompiledNetwork.supports(network) else network
