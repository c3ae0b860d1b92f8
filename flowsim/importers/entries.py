"""A checkpoint as a flat dictionary, and what the keys of its entries mean."""

import itertools
import json
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from flowsim.importers.checkpoint_files import require_size
from flowsim.importers.pickles import TensorArray, UnsupportedTensor
from flowsim.support.errors import InputError

EXPECTED_LAYOUT = "give u, v and w, each of shape (width, order), or one array (3, width, order)"

_MAX_DEPTH = 8
_MAX_ENTRIES = 1_000_000
_MAX_LAYERS_IN_LIST = 16  # a longer list of arrays is a time series

# These patterns match keys in lower case. A record describes the training or the group, and does
# not change the network's function.
TRAINING_STATE = re.compile(
    r"(.*[._])?(opt|optim|optimi[sz]ers?|(lr_)?schedulers?|scaler|callbacks|loops|rng)(_\w+)?\..*"
    r"|(.*[._])?(grads?|gradients?|exp_avg|momentum|velocity)([._].*)?"
)
CONFIGURATION = re.compile(
    r"(.*[._])?(args|arguments|config|configuration|cfg|conf|hparams|hyper_?param\w*|settings"
    r"|options|meta|metadata)(_\w+)?\..*"
)
_RECORD = re.compile(
    r"(.*[._])?(init|initial|loss|losses|accs?|accuracy|accuracies|history|hist|lrs?|metrics|rng"
    r"|(?<!batch_)stats|train|val|valid|validation|test|eval|wd|decay|indices|idx|seeds?"
    r"|(fourier|dft)(?!.*\.(weight|bias)$))([._].*)?"
    r"|(.*[._])?(norms|(weights?|params?|parameter|l[12]|total|update|[uvw]\d?)_norm|steps?|epochs?"
    r"|iter\w*|times?|elapsed|seconds|shares|logits|data|dataset|inputs|targets|labels|table|basis"
    r"|irreps?|freqs?|frequencies|characters|projectors|spectral_weights|spectrum|margins?|errors?"
    r"|ranks?|entropy|sparsity|gini|ipr|betas|eps|frac|fraction|learning_rate)"
)
_PARAMETER = re.compile(
    r"(.*[._])?(weights?|kernel|bias(es)?|running|gamma|scale|gain|temperature|[lr]?embed\w*|emb"
    r"|unembed\w*)(\d+|[._].*)?"
    r"|(.*\.)?([wb](\d+|_\w+|in|out)?|e_?[abxylr12]?|(fc|linear|layer)(_?\d+|_left|_right)?"
    r"|alpha|offset|shift|hidden|readout|head)"
    r"|(.*\.)?(params|parameters|layers)(\.\d+)+"
)
_BIAS = re.compile(r".*bias.*|(.*\.)?b(\d+|_\w+|in|out)?")


@dataclass
class Checkpoint:
    """The leaves of nested containers, under dotted keys such as "model.fc1.weight".

    Attributes:
        values: Every leaf, by key.
        arrays: The leaves that are arrays of real numbers, converted to numpy.
        parents: For each key, the prefix of the container that holds it, such as "model.".
        snapshot_prefix: The prefix of the selected network, which `is_record` disregards.
    """

    values: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    parents: dict[str, str] = field(default_factory=dict)
    snapshot_prefix: str = ""

    def add_entry(self, key: str, value: Any, parent: str) -> None:
        """Add the leaf `value` under `key`, as a member of the container with prefix `parent`."""
        if len(self.values) >= _MAX_ENTRIES:
            raise InputError(f"there are over {_MAX_ENTRIES:,} entries; save the weights alone")
        self.values[key] = value
        self.parents[key] = parent
        is_listed_parameter = isinstance(value, list | tuple) and (
            is_parameter(key) or any(getattr(item, "ndim", 0) > 1 for item in value[:1])
        )
        is_scalar_bias = isinstance(value, float) and re.search(r"bias$|\bb_in$", key.lower())
        if hasattr(value, "__array__") or is_listed_parameter or is_scalar_bias:
            with suppress(NotNumericError):
                self.arrays[key] = to_real_array(value, key)

    def remove_entries(self, keys: Iterable[str]) -> None:
        """Remove the entries with these `keys`."""
        for key in list(keys):
            del self.values[key]
            self.arrays.pop(key, None)

    def is_record(self, key: str) -> bool:
        """Return whether `key` names something that does not change the network's function."""
        name = key.removeprefix(self.snapshot_prefix).lower()
        return any(kind.fullmatch(name) for kind in (_RECORD, TRAINING_STATE, CONFIGURATION))

    def is_tensor(self, key: str) -> bool:
        """Return whether the entry `key` is or was a torch tensor."""
        value = self.values[key]
        return isinstance(value, TensorArray | UnsupportedTensor) or hasattr(value, "detach")

    def find_key(self, name: str) -> str | None:
        """Return the one key for `name`. For "u" that can be u, U, model.u or u.weight."""
        keys = [k for k in self.values if k.lower().removesuffix(".weight").split(".")[-1] == name]
        keys = [key for key in keys if not np.isscalar(self.values[key])]
        if len(keys) > 1:
            keys = [key for key in keys if not self.is_record(key)] or keys
        if len(keys) > 1:
            raise InputError(f"{name} could be {keys[0]!r} or {keys[1]!r}; keep only one")
        return keys[0] if keys else None


def is_parameter(key: str) -> bool:
    """Return whether `key` is a usual name of a network's parameter."""
    return bool(_PARAMETER.fullmatch(key.lower()))


def is_bias(key: str) -> bool:
    """Return whether `key` is a usual name of a bias."""
    return bool(_BIAS.fullmatch(key.lower()))


def is_container(value: Any) -> bool:
    """Return whether `value` is a mapping, a namespace, or a list of mappings or such pairs."""
    if isinstance(value, list | tuple):
        pairs = (item for item in value if isinstance(item, list | tuple) and len(item) == 2)
        return any(isinstance(item, Mapping) for item in itertools.chain(value, *pairs))
    return isinstance(value, Mapping | Namespace | SimpleNamespace)


def flatten_checkpoint(source: Any) -> Checkpoint:
    """Flatten the container `source`. The key of a list's item is its index."""
    checkpoint = Checkpoint()
    _add_items(checkpoint, source, "", 0)
    return checkpoint


def _add_items(checkpoint: Checkpoint, container: Any, prefix: str, depth: int) -> None:
    if depth > _MAX_DEPTH:
        return
    items: Iterable[tuple[Any, Any]]
    if isinstance(container, list | tuple):
        items = enumerate(container)
    else:
        items = (container if isinstance(container, Mapping) else vars(container)).items()
    for name, value in items:
        key = f"{prefix}{name}".replace("/", ".")
        value = _decode_text(value)
        if is_container(value) or _is_parameter_list(value):
            _add_items(checkpoint, value, f"{key}.", depth + 1)
        else:
            checkpoint.add_entry(key, value, prefix)


def _decode_text(value: Any) -> Any:
    """Unwrap a numpy string, and parse a configuration that is stored as JSON text."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "SU" and value.size == 1:
        value = value.astype(str).item()
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _is_parameter_list(value: Any) -> bool:
    """Return whether `value` is a short list of arrays that cannot be stacked."""
    if not isinstance(value, list | tuple) or len(value) > _MAX_LAYERS_IN_LIST:
        return False
    return len({getattr(item, "shape", None) for item in value}) > 1


class NotNumericError(InputError):
    """A value is no array of real numbers. That is harmless in an entry that is not needed."""


def to_real_array(values: Any, name: str) -> np.ndarray:
    """Convert `values`, an array, a tensor or a list of those. `name` is for error messages."""
    try:
        if hasattr(values, "detach"):
            require_size(8 * values.numel(), name)
            tensor = values.detach().cpu()
            values = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
        elif isinstance(values, list | tuple) and any(hasattr(item, "shape") for item in values):
            values = [to_real_array(item, name) for item in values]
            require_size(8 * sum(item.size for item in values), name)
        array = np.asarray(values)
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError, AttributeError, LookupError):
        array = None
    if array is None or isinstance(values, UnsupportedTensor):
        raise NotNumericError(f"{name} is not a dense, rectangular array; {EXPECTED_LAYOUT}")
    if array.dtype.kind not in "iuf":
        raise NotNumericError(
            f"{name} must hold real numbers, not {array.dtype.name}; {EXPECTED_LAYOUT}"
        )
    require_size(8 * array.size, name)
    return array
