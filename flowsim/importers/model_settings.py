"""The activation, architecture and output scale that a checkpoint states beside its weights."""

import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

from flowsim.importers.entries import CONFIGURATION, TRAINING_STATE, Checkpoint
from flowsim.importers.pickles import ARGUMENT_KEY, CLASS_KEY
from flowsim.support.errors import InputError

# These patterns match keys in snake case.
_ACTIVATION_KEY = re.compile(
    r"(.*\.)?((?!out|final|last|att)\w+_)?(act|activ|actv|activations?|non_?lin(earity)?)"
    r"(_?(f|fn|fun|func|function|type|name|cls|class|str))?(\.(name|type|_target_))?"
)
_ACTIVATION_FLAG_KEY = re.compile(r"(?:.*\.)?(?:use_|is_)?(relu|gelu|silu|tanh|softplus|quadratic)")
_EXPONENT_KEY = re.compile(r"(.*\.)?((act\w*|poly)_)?(power|exponent|degree)")
# The settings under such a key are not the network's.
_OTHER_SECTION = re.compile(r"(.*[._])?(init\w*|noise|loss|lr|schedule|data\w*|augment\w*)\..*")
_ARCHITECTURE_KEY = re.compile(r"(.*\.)?(architecture|arch|model|model_(type|name|class))(\.name)?")
_BETA_KEY = re.compile(r"(.*\.)?(softplus_|act\w*_)?beta")
_NORMALISATION_KEY = re.compile(
    r"(.*\.)?(use_)?((layer|batch|rms)_?norm|ln|normali[sz]ation_type|norm_layer)"
)
_OUTPUT_SCALE_KEY = re.compile(
    r"(.*\.)?(output|out|logits?|readout|final)_?(scale|scaling|mult|multiplier|gain|factor)"
    r"(_factor)?|(.*\.)?scale_(out|output|logits?)"
)
# A factor that could act on the inputs, on the logits or only on the initial weights.
_OTHER_SCALE_KEY = re.compile(
    r"(.*\.)?((input|in|embed\w*|hidden|act\w*|model|logits?|softmax|output)_)?"
    r"(scale|scaling|gain|multiplier|temperature|alpha)(_factor|\d)?"
)
# Outside a configuration, any other scale is as ambiguous.
_ANY_SCALE_KEY = re.compile(r"(.*[._])?scal(e|ing)(_\w+)?")
# These match values in lower case, without their module, spaces and punctuation.
_ACTIVATIONS = {
    "quadratic": re.compile(r"quad(ratic)?|squared?|sq|x2|pow(er)?2"),
    "relu": re.compile("relu"),
    "softplus": re.compile("softplus"),
}
_DISABLED = ("", "0", "false", "none", "null", "no", "identity")


def is_scale(key: str) -> bool:
    """Return whether `read_model_settings` interprets a scalar under `key`."""
    name = _to_snake_case(key)
    if _OUTPUT_SCALE_KEY.fullmatch(name) or _OTHER_SCALE_KEY.fullmatch(name):
        return True
    is_training_scale = re.search(r"init|loss|lr|noise|time", name.rpartition(".")[2])
    return bool(_ANY_SCALE_KEY.fullmatch(name)) and not (
        is_training_scale or CONFIGURATION.fullmatch(name)
    )


def read_model_settings(
    checkpoint: Checkpoint, overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Return the settings that `checkpoint` states, and a note for the user on each.

    A setting in `overrides` replaces the file's, and settles any doubt about it. Without that,
    a setting that is unsupported, ambiguous or stated in two ways is rejected.
    """
    stated: dict[str, tuple[str, Any]] = {}
    for setting, key, value in _iter_statements(checkpoint, overrides):
        first_key, first_value = stated.setdefault(setting, (key, value))
        is_numeric = isinstance(value, Real) and isinstance(first_value, Real)
        is_close = is_numeric and math.isclose(value, first_value, rel_tol=1e-6)  # as in float32
        if key != first_key and value != first_value and not is_close:
            raise InputError(
                f"{first_key!r} gives {setting} {first_value}, but {key!r} gives {value}; "
                f"choose with --{setting.replace('_', '-')}"
            )
    if stated.get("architecture", ("", ""))[1] == "bilinear":
        stated.pop("activation", None)
    if overrides.get("activation", stated.get("activation", ("", ""))[1]) != "softplus":
        stated.pop("beta", None)
    notes = [f"Read {setting} {value} from {key!r}" for setting, (key, value) in stated.items()]
    return {setting: value for setting, (_, value) in stated.items()}, notes


def _iter_statements(
    checkpoint: Checkpoint, overrides: Mapping[str, Any]
) -> Iterator[tuple[str, str, Any]]:
    """Yield (setting, key, value) for each entry that states a setting outside `overrides`."""
    needs_activation = "activation" not in overrides
    needs_activation &= overrides.get("architecture", "additive") == "additive"
    scalars = dict(_iter_scalars(checkpoint))
    is_softplus = any(_simplify_name(value) == "softplus" for value in scalars.values())
    for key, value in scalars.items():
        name = _to_snake_case(key)
        if needs_activation and (activation := _get_activation_name(name, value)):
            yield "activation", key, _parse_activation(key, activation)
        if is_softplus and "beta" not in overrides and _BETA_KEY.fullmatch(name):
            yield "beta", key, value
        if "architecture" not in overrides:
            _require_no_normalisation(key, value)
            is_named = _ARCHITECTURE_KEY.fullmatch(name) or name.endswith(CLASS_KEY)
            if is_named and _simplify_name(value).startswith("bilinear"):
                yield "architecture", key, "bilinear"
        if "output_scale" not in overrides and is_scale(key):
            if _OUTPUT_SCALE_KEY.fullmatch(name):
                yield "output_scale", key, value
            else:
                _require_unit_scale(key, value)


def _iter_scalars(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    for key, value in checkpoint.values.items():
        if key in checkpoint.arrays and checkpoint.arrays[key].size == 1:
            value = checkpoint.arrays[key].item()
        elif callable(value):  # a function, class or module that was passed in memory
            value = getattr(value, "__name__", type(value).__name__)
        elif isinstance(value, list | tuple) and len(value) == 1:
            value = value[0]
        is_unrelated = any(kind.fullmatch(key.lower()) for kind in (TRAINING_STATE, _OTHER_SECTION))
        if isinstance(value, str | Real) and not is_unrelated:
            yield key, value


def _to_snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", key).lower()


def _simplify_name(value: Any) -> str:
    """Return "relu" for "ReLU", "nn.ReLU()" and "torch.nn.functional.relu"."""
    name = str(value).lower().partition("(")[0].rpartition(".")[2]
    return re.sub(r"[\W_]|activation$", "", name.replace("²", "2"))


def _get_activation_name(name: str, value: Any) -> str | None:
    """Return the activation that the entry `name` with `value` states, in the file's spelling."""
    if isinstance(value, bool):
        return flag[1] if value and (flag := _ACTIVATION_FLAG_KEY.fullmatch(name)) else None
    if not isinstance(value, str):
        return f"x^{value:g}" if _EXPONENT_KEY.fullmatch(name) else None
    if ARGUMENT_KEY in name:
        return value if _ACTIVATION_FLAG_KEY.fullmatch(_simplify_name(value)) else None
    if not name.endswith(CLASS_KEY):
        return value if _ACTIVATION_KEY.fullmatch(name) else None
    is_torch_activation = ".modules.activation." in value and "Softmax" not in value
    is_known = any(kind.fullmatch(_simplify_name(value)) for kind in _ACTIVATIONS.values())
    owner = name.removesuffix(f".{CLASS_KEY}")
    return value if is_torch_activation or is_known or _ACTIVATION_KEY.fullmatch(owner) else None


def _parse_activation(key: str, value: str) -> str:
    for activation, spellings in _ACTIVATIONS.items():
        if spellings.fullmatch(_simplify_name(value)):
            return activation
    raise InputError(
        f"{key!r} names the activation {value[:60]!r}, which is none of {', '.join(_ACTIVATIONS)}; "
        "choose with --activation, which in Python can be a function"
    )


def _require_no_normalisation(key: str, value: Any) -> None:
    is_module = key.endswith(CLASS_KEY) and re.search(r"Norm(\dd)?$", str(value))
    is_enabled = _NORMALISATION_KEY.fullmatch(_to_snake_case(key)) and isinstance(value, str | int)
    if is_module or (is_enabled and str(value).lower() not in _DISABLED):
        raise InputError(
            f"{key!r} is {value}, and flowsim's network has no normalisation; if the network "
            "does not use it, give --architecture additive"
        )


def _require_unit_scale(key: str, value: Any) -> None:
    # In a configuration, alpha is usually an optimizer's rate or the scale of the initial weights.
    is_hyperparameter = key.lower().endswith("alpha") and CONFIGURATION.fullmatch(key.lower())
    if not isinstance(value, str | bool) and value != 1 and not is_hyperparameter:
        raise InputError(
            f"{key!r} is {value:g}, and the file does not say what it scales; give the factor of "
            "the logits as --output-scale (output_scale in Python), or 1 if there is none"
        )
