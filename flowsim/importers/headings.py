"""What the headings of a training log mean, and which of them make an accuracy curve."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from flowsim.importers.log_columns import Columns
from flowsim.importers.messages import format_names
from flowsim.support.errors import InputError

type Words = frozenset[str]

_SPELLINGS = {
    "acc": r"accs?|accuracy|accuracies|acc1|top1",
    "loss": r"loss|losses",
    "train": r"tr|trn|train|training",
    "val": r"val|valid|validation|dev|holdout|heldout",
    "eval": r"eval|evaluation",
    "test": r"te|test|testing",
    "step": r"steps?",
    "iter": r"its?|itr|iters?|iterations?|updates?",
    "epoch": r"ep|epochs?",
    "percent": r"%|pct|percent|percentage",
}
_HELD_OUT_SPLITS = ("val", "eval", "test")  # in order of preference
_AXES = ("step", "iter", "epoch")  # likewise
SPLITS = frozenset({"train", *_HELD_OUT_SPLITS})
# Words that may stand beside the name of an axis. Any other makes it a duration, rate or setting.
_AXIS_QUALIFIERS = {"global", "trainer", "optimizer", "opt", "gradient", "grad", "current", "total"}
_AXIS_QUALIFIERS |= {"num", "number", "no", "n", "count", "idx", "index", "log", "logged", *SPLITS}
_AXIS_QUALIFIERS |= {"list", "history", "hist", "recorded"}
# Words beside an accuracy that change nothing, and words that make it another quantity.
_NEUTRAL_WORDS = {"epoch", "percent", "metrics", "set", "history", "mean", "avg"}
_NEUTRAL_WORDS |= {"sparse", "categorical"}
_DERIVED_WORDS = {"loss", "min", "max", "std", "best", "final", "gap", "target", "threshold"}
_DERIVED_WORDS |= {"top3", "top5", "5", "delta", "diff", "err", "error", "grad", "stderr", "sem"}
_DERIVED_WORDS |= {"time"}


@lru_cache(maxsize=4096)
def get_words(heading: str) -> Words:
    """Return the words of `heading` in one spelling each, without the run name that W&B adds."""
    *run_name, metric = unicodedata.normalize("NFKC", heading).split(" - ")
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=val|ain|est)(?=acc|loss)", " ", metric).lower()
    text = re.sub(r"(top[-_ ]|@)1\b|top_1_", " acc ", text)
    words = frozenset(
        next((word for word, forms in _SPELLINGS.items() if re.fullmatch(forms, token)), token)
        for token in re.findall(r"[^\W_]+|%", text)
    )
    # "Accuracy - validation" has no run name in it.
    all_words = words | get_words(" ".join(run_name)) if run_name else words
    return all_words if len(words) == 1 and all_words - SPLITS - {"percent"} == {"acc"} else words


def is_heading(text: str) -> bool:
    """Return whether `text` names an axis, an accuracy or the values of a long form."""
    return rank_axis(text) is not None or "acc" in get_words(text) or is_value(text)


def is_value(heading: str) -> bool:
    """Return whether `heading` is "value" or "score", whose metric is named elsewhere."""
    return get_words(heading) - {"metric", "scalar"} in ({"value"}, {"score"})


def is_metric(heading: str) -> bool:
    """Return whether `heading` names an accuracy or a loss."""
    return bool(get_words(heading) & {"acc", "loss"})


def is_split_accuracy(words: Words) -> bool:
    """Return whether `words` name only a split and its accuracy."""
    return bool(words & SPLITS) and words - SPLITS == {"acc"}


def rank_axis(heading: str) -> tuple[int, int] | None:
    """Return how well `heading` names the axis, the least being best, or None if it does not."""
    if heading.split(" - ")[-1] == "_step":  # W&B's count of rows
        return len(_AXES), 0
    words = get_words(heading.rstrip(".").split(".")[-1])
    for index, axis in enumerate(_AXES):
        if words - _AXIS_QUALIFIERS == {axis} and not get_words(heading) & _DERIVED_WORDS:
            return index, 0 if words == {axis} else 1 if "global" in words else 2
    return None


def infer_exported_words(file_name: str, is_rising: bool) -> Words:
    """Return the meaning of TensorBoard's column Value, from a `file_name` run-RUN-tag-TAG.

    If the name does not tell, a series that `is_rising` is an accuracy.
    """
    run_name, marker, tag = file_name.rpartition("tag-")
    words = get_words(tag)
    if not words & SPLITS:  # Keras has a run for each split
        words |= get_words(re.split(r"[\W_]", run_name.rstrip("-_ "))[-1]) & SPLITS
    if marker or "acc" in words:
        return words if words & SPLITS else words & {"acc", *_DERIVED_WORDS}
    return words & (SPLITS | _DERIVED_WORDS) | {"acc"} if is_rising else frozenset()


def select_accuracy_columns(
    meanings: dict[str, Words], columns: Columns, validation: str | None, train: str | None
) -> tuple[str, str | None]:
    """Return the headings of the `validation` and `train` accuracy, choosing those that are None.

    `meanings` has the words of each heading in `columns`.
    """
    accuracies = {n: w for n, w in meanings.items() if "acc" in w and not w & _DERIVED_WORDS}
    training = [n for n, words in accuracies.items() if "train" in words and n != validation]
    held_out = [n for n, words in accuracies.items() if words & SPLITS and "train" not in words]
    unqualified = [n for n, words in accuracies.items() if words - _NEUTRAL_WORDS == {"acc"}]
    # An accuracy without a split belongs with a loss without one, which Keras takes in training.
    loss_splits = [words & SPLITS for words in meanings.values() if "loss" in words]
    has_held_out_loss = all(loss_splits) and set().union(*loss_splits) - {"train"}
    if not held_out and (training or not loss_splits or has_held_out_loss):
        held_out = unqualified

    def rank_accuracy(name: str) -> tuple[Any, ...]:
        extra_words = meanings[name] - SPLITS - {"acc", "percent"}
        split_rank = [split not in meanings[name] for split in _HELD_OUT_SPLITS]
        is_summary = len(columns[name]) == 1
        return is_summary, split_rank, bool(extra_words - _NEUTRAL_WORDS), bool(extra_words)

    validation = validation or _select_best(held_out, rank_accuracy, "validation")
    if validation is None and all(name.isdecimal() for name in columns):
        raise InputError(
            "there is no header; head the columns step,train_acc,val_acc, or give their numbers "
            f"from 1 to {len(columns)} as --step-column, --train-column and --validation-column"
        )
    if validation is None:
        raise InputError(
            f"no column is known to be a validation accuracy (there are {format_names(columns)}); "
            "a loss, or an accuracy of unknown or training split, is not taken for one; if one is, "
            "name it with --validation-column"
        )
    candidates = [name for name in training or unqualified if name != validation]
    return validation, train or _select_best(
        candidates, lambda name: (rank_accuracy(name), _rank_prefix(name, validation)), "train"
    )


def select_step_column(columns: Columns, accuracy: str) -> str | None:
    """Return the best axis in `columns` among those in most rows of the column `accuracy`."""
    rows = columns[accuracy].index
    ranks = {}
    for name in filter(rank_axis, columns):
        steps = columns[name].reindex(rows).dropna()
        if 2 * len(steps) >= len(rows):
            is_constant = bool((steps == steps.iloc[0]).all())
            has_split = bool(get_words(name) & SPLITS)
            ranks[name] = is_constant, rank_axis(name), _rank_prefix(name, accuracy), has_split
    return _select_best(list(ranks), ranks.__getitem__, "step")


def _rank_prefix(heading: str, other: str) -> int:
    """Return less for headings that start with the same words: "muon.step" and "muon.val_acc"."""
    return -len(re.findall(r"[\W_]", commonprefix([heading, other])))  # noqa: RUF071


def _select_best(names: list[str], rank: Callable[[str], Any], role: str) -> str | None:
    best_rank = min(map(rank, names), default=None)
    if len(tied := [name for name in names if rank(name) == best_rank]) > 1:
        raise InputError(
            f"columns {format_names(tied)} could mean the same; choose with --{role}-column"
        )
    return tied[0] if tied else None
