"""The wide model's predictions and the verdicts on the conjecture, for a study's page."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowsim.explorer.description import format_value
from flowsim.reports.conjecture.model import get_wide_model, is_in_scope
from flowsim.reports.conjecture.samples import Sample, group_samples
from flowsim.reports.conjecture.verdicts import evaluate_clauses
from flowsim.studies.results import find_varying_settings, format_label
from flowsim.wide.scope import MAX_GROWING_FRACTION


def predict_samples(samples: Sequence[Sample]) -> dict[Sample, dict[str, Any]]:
    """Return the model's values for each of `samples` to which it applies.

    intervals (deltas, classes + 1, 3): the mean, and its interval for the sample's number of runs.
        They are NaN where too many neurons grow.
    limits (deltas, classes + 1): at infinite width; NaN unless the runs follow the model.
    """
    predictions = {}
    for series in group_samples(_select_in_scope(samples), "width"):
        model = get_wide_model(series)
        limits = np.where(model.is_followed[:, None], model.limit, np.nan)
        for sample in series:
            intervals = np.full((*limits.shape, 3), np.nan)
            growing_count = model.predict_growing(max(sample.width, 2)).sum()
            if sample.width > 1 and growing_count <= MAX_GROWING_FRACTION * sample.width:
                intervals = np.stack(model.predict(sample.width, sample.run_count or 1), axis=-1)
            predictions[sample] = {"intervals": intervals, "limits": limits}
    return predictions


def describe_verdicts(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Return the report's findings on `samples`, one for each clause and family."""
    varying = find_varying_settings([sample.cell for sample in samples])
    names = [name for name in varying if name not in ("width", "sample", "tau")]
    return [
        {
            "claim": f"{clause.number}. {clause.claim}",
            "label": format_label(sample.cell.settings, list(dict.fromkeys(["group", *names]))),
            "settings": {name: format_value(sample.cell.settings[name]) for name in names},
            "measured": measured,
            "implied": implied,
        }
        for clause in evaluate_clauses(_select_in_scope(samples))
        for sample, implied, measured in clause.findings
    ]


def _select_in_scope(samples: Sequence[Sample]) -> list[Sample]:
    return [
        sample
        for sample in samples
        if sample.settings and is_in_scope(sample) and not sample.cell.settings.get("variant")
    ]
