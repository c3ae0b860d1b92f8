"""The settings and the status of a run, in words."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any
from urllib.parse import unquote

from flowsim.runs.record import Record
from flowsim.support.options import Options

WEIGHT_LABELS = {"count": "count", "energy": "energy", "logit": "scale in the logits"}
_STATUS_TEXTS = {
    "limit": "The run reached the limit t → ∞",
    "stationary": "The weights converged",
    "horizon": "The run reached the requested end",
    "budget": "The run exhausted its budget",
    "unfinished": "The run is unfinished",
    "failed": "The run failed",
}


def describe_record(run: Record) -> dict[str, Any]:
    """Return the title, the status and the table of settings of the page of `run`."""
    return {
        "title": run.caption(),
        "status": f"{_STATUS_TEXTS.get(run.status, run.status)}: {run.message}.",
        "settings": describe_settings(type(run.settings), run.settings.to_dict()),
    }


def describe_settings(settings_type: type[Options], values: Mapping[str, Any]) -> list[list[str]]:
    """Return the name, value and meaning of each setting of `settings_type` that `values` sets."""
    if observers := values.get("observe"):  # their names are stored percent-encoded
        values = {**values, "observe": unquote(observers)}
    return [
        [field.name, format_value(values[field.name]), field.metadata["help"]]
        for field in fields(settings_type)
        if values.get(field.name) is not None
    ]


def format_value(value: Any) -> str:
    """Format the `value` of a setting. None is "default", as in study files."""
    if value is None:
        return "default"
    return f"{value:.12g}" if isinstance(value, float) else str(value)
