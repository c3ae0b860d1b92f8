"""Select one network in a checkpoint that holds several copies of it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from flowsim.importers.entries import TRAINING_STATE, Checkpoint, is_parameter
from flowsim.importers.messages import format_names
from flowsim.support.errors import InputError

_TOP_LEVEL = "."  # the name of a snapshot that has no prefix
# These patterns match a snapshot's name in lower case.
_FINAL = re.compile(r"(.*[._])?(final|last|latest|end|trained)([._].*)?")
_CURRENT = re.compile(r"(\.|_?(model|net|network|state|dict|params|weights|theta))+")
_INITIAL = re.compile(r"(.*[._])?(init|initial|start|untrained)([._].*)?")
_SEPARATE_RUN = re.compile(r"(.*[._])?(seed|run|trial|fold|lr|wd|decay|width|frac)s?[\W_]*\d+\D*")
_SNAPSHOT_SUFFIX = re.compile(r"(.+?)_((?:step|epoch|iter|t)?_?\d+|init|initial|final)")
_DECIMAL = re.compile(r"(.*\D)?0\.\d+\D*")  # a rate or a fraction, not a step


def select_snapshot(checkpoint: Checkpoint, requested: str | int | None) -> list[str]:
    """Remove all snapshots but one from `checkpoint`, and return a note for the user, if any.

    `requested` is a snapshot's name, the number in its name, or a negative index in the order of
    training. None selects the last snapshot.
    """
    _unstack_arrays(checkpoint)
    _move_suffixes(checkpoint)
    network_prefixes = _find_networks(checkpoint)
    prefixes = {prefix[:-1] or _TOP_LEVEL: prefix for prefix in _shorten_prefixes(network_prefixes)}
    names = sorted(prefixes, key=_get_training_order)
    if len(names) < 2:
        if requested is not None and str(requested) not in ("-1", *names):
            raise InputError(f"there is no snapshot {requested}; leave --snapshot out")
        checkpoint.snapshot_prefix = "".join(network_prefixes)
        return []
    name = _find_last(names) if requested is None else _find_requested(names, str(requested))
    known_prefixes = set(prefixes.values())
    other_keys = []
    for key in checkpoint.values:
        owner = max(known_prefixes.intersection(_iter_prefixes(key)), key=len, default=None)
        is_shared = owner is None or (not owner and key not in checkpoint.arrays)
        if owner != prefixes[name] and not is_shared:
            other_keys.append(key)
    checkpoint.remove_entries(other_keys)
    checkpoint.snapshot_prefix = network_prefixes[list(prefixes).index(name)]
    return [
        f"Read snapshot {name!r} of {len(names):,} ({format_names(names)}); "
        "choose another with `analyze --snapshot`"
    ]


def _unstack_arrays(checkpoint: Checkpoint) -> None:
    """Split parameters that all have a leading axis of snapshots: u becomes 0.u, 1.u and so on."""
    stacks = {
        key: array
        for key, array in checkpoint.arrays.items()
        if array.ndim > 1 and not checkpoint.is_record(key) and _is_weight_key(key, array)
    }
    shapes = [array.shape for array in stacks.values()]
    dimensions = [len(shape) for shape in shapes]
    is_stacked = dimensions == [4] or dimensions.count(3) > 1
    if not is_stacked or len({shape[0] for shape in shapes}) > 1:
        return
    if any(not is_parameter(key) and _is_packed(array) for key, array in stacks.items()):
        vectors = {key.lower().split(".")[-1] for key in stacks}
        if not vectors >= set("uvw"):
            return  # several arrays (3, width, order)
    checkpoint.remove_entries(stacks)
    for key, stack in stacks.items():
        for index, array in enumerate(stack):
            checkpoint.add_entry(f"{index}.{key}", array, f"{index}.{checkpoint.parents[key]}")


def _move_suffixes(checkpoint: Checkpoint) -> None:
    """Rename u_500 to 500.u, if all the weights come in complete sets with such suffixes."""
    suffixed = {}
    for key, array in checkpoint.arrays.items():
        parts = _SNAPSHOT_SUFFIX.fullmatch(key)
        if parts and _is_weight_key(parts[1], array) and not checkpoint.is_record(parts[1]):
            suffixed[key] = parts[2], parts[1]
        elif array.ndim > 1 and _is_weight_key(key, array) and not checkpoint.is_record(key):
            return
    labels = {label for label, _ in suffixed.values()}
    stems = {stem for _, stem in suffixed.values()}
    if len(stems) > 1 and len(suffixed) == len(labels) * len(stems):
        for key, (label, stem) in suffixed.items():
            checkpoint.add_entry(f"{label}.{stem}", checkpoint.values[key], f"{label}.")
        checkpoint.remove_entries(suffixed)


def _is_weight_key(key: str, array: np.ndarray) -> bool:
    is_vector = key.lower().split(".")[-1] in ("u", "v")
    return is_parameter(key) or is_vector or (array.ndim > 2 and array.shape[-3] == 3)


def _is_packed(array: np.ndarray) -> bool:
    return array.ndim == 3 and len(array) == 3


def _iter_prefixes(key: str) -> Iterator[str]:
    """Yield "", "a." and "a.b." for the key "a.b"."""
    yield ""
    yield from (f"{key}."[: dot.end()] for dot in re.finditer(r"\.", f"{key}."))


def _find_networks(checkpoint: Checkpoint) -> list[str]:
    """Return the prefixes under which one set of matrices repeats, and covers all the weights."""
    matrices = {
        key: array
        for key, array in checkpoint.arrays.items()
        if array.ndim > 1 and _is_weight_key(key, array)
        if not TRAINING_STATE.fullmatch(key.lower())
    }
    required = {key for key in matrices if not checkpoint.is_record(key)} or matrices.keys()
    members: dict[str, dict[str, str]] = defaultdict(dict)  # prefix → suffix → key
    for key in matrices:
        for prefix in _iter_prefixes(key):
            members[prefix][key[len(prefix) :]] = key
    layouts = dict.fromkeys(
        frozenset(keys)
        for keys in members.values()
        if len(keys) > 1 or _is_packed(matrices[next(iter(keys.values()))])
    )
    for layout in sorted(layouts, key=lambda suffixes: (len(suffixes), sum(map(len, suffixes)))):
        prefixes = [prefix for prefix, keys in members.items() if layout <= keys.keys()]
        keys = {members[prefix][suffix] for prefix in prefixes for suffix in layout}
        if required <= keys and ("" not in layout or all(_is_packed(matrices[k]) for k in keys)):
            return prefixes
    return []


def _shorten_prefixes(prefixes: list[str]) -> list[str]:
    """Shorten "500.model." to "500.", so that a snapshot includes its own settings."""
    ancestors = [list(_iter_prefixes(prefix[:-1])) if prefix else [""] for prefix in prefixes]
    counts = Counter(ancestor for chain in ancestors for ancestor in chain)
    return [next((a for a in chain[1:] if counts[a] == 1), chain[-1]) for chain in ancestors]


def _get_training_order(name: str) -> tuple[int, list[int]]:
    stages = {_INITIAL: -1, _FINAL: 2, _CURRENT: 1}
    stage = next((stage for kind, stage in stages.items() if kind.fullmatch(name.lower())), 0)
    return stage, [int(number) for number in re.findall(r"\d{1,18}", name)]


def _find_last(names: list[str]) -> str:
    """Return the last of the sorted `names`, unless they do not tell the order of training."""
    last_stage = _get_training_order(names[-1])[0]
    tied = [name for name in names if _get_training_order(name)[0] == last_stage]
    is_series = len({re.sub(r"\d+(?=\D*$)", "0", name) for name in tied}) == 1
    is_sweep = any(kind.fullmatch(names[-1].lower()) for kind in (_SEPARATE_RUN, _DECIMAL))
    if len(tied) > 1 and (is_sweep or not is_series):
        raise InputError(
            f"there are several networks ({format_names(tied)}), and none is known to be the "
            "last; choose one with `analyze --snapshot`"
        )
    return names[-1]


def _find_requested(names: list[str], requested: str) -> str:
    if requested in names:
        return requested
    if re.fullmatch(r"-[1-9]\d{0,8}", requested) and -int(requested) <= len(names):
        return names[int(requested)]
    matches = [name for name in names if re.fullmatch(rf"(.*\D)?0*{re.escape(requested)}\D*", name)]
    if len(matches) != 1:
        raise InputError(f"there is no snapshot {requested}; choose from {format_names(names)}")
    return matches[0]
