"""The commands and their options. Nothing here imports numpy, so that --help is fast.

Values stay text, and only those that were given are passed on: the library parses and validates
them, and supplies the defaults.
"""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from flowsim import __version__
from flowsim.network.settings import Settings
from flowsim.support.errors import InputError
from flowsim.support.options import DEFAULT_DELTA, DEFAULT_EPSILON, Options
from flowsim.support.registry import MODEL_SETTINGS

# Only for the help text, because the classes that decide this import numpy. Tests keep them equal.
PLOT_KINDS = (
    *("commitment", "purity", "times", "norms", "heatmap", "shares", "neuron", "trajectory"),
    *("loss", "accuracy", "margin", "spectrum", "wide"),
)
RESUMABLE_SETTINGS = (
    *("until", "tolerance", "solver", "max_evaluations", "max_seconds", "device"),
    *("save_at", "observe", "patience", "threads"),
)
CURVE_OPTIONS = {
    "step_column": "heading of the steps (without a header, its number from 1), or row to count",
    "validation_column": "heading of the validation accuracy",
    "train_column": "heading of the training accuracy",
    "scale": "fraction or percent",
    "where": "keep the rows with this cell, as in seed=0; may be repeated",
}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `InputError`, and omits the options that were not given."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def parse_arguments(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the name of the command in `arguments`, and the options that were given."""
    main_parser = Parser(
        prog="flowsim",
        description="Follow the training of small networks on finite groups to t = ∞.",
        epilog="Start with: flowsim run --group S3 --width 256 --out run.h5",
    )
    main_parser.add_argument("--version", action="version", version=f"flowsim {__version__}")
    subparsers = main_parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (help_text, add_arguments) in COMMANDS.items():
        parser = subparsers.add_parser(
            name, help=help_text, description=help_text[0].upper() + help_text[1:] + "."
        )
        if name in arguments[:1]:
            add_arguments(parser)
    # argparse takes the value in "--tau -1e-3" for an option, but not that in "--tau=-1e-3".
    joined = re.sub(r"(\0--[\w-]+)\0(?=-(\.?\d|inf))", r"\1=", "\0".join(["", *arguments]))
    parsed, unknown = main_parser.parse_known_args(joined.split("\0")[1:])
    options = vars(parsed)
    command = options.pop("command")
    if unknown:
        subparsers.choices[command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return command, options


def _add_run_arguments(parser: Parser) -> None:
    _add_settings(parser, Settings)
    _add_output_options(parser, "FILE", "run file to write; without it only the summary is printed")
    _add_dry_run_flag(parser)


def _add_ensemble_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--seeds", required=True, help="a count (32 means 0 to 31), or a list such as 3,7,10-19"
    )
    _add_settings(parser, Settings, excluded=["seed"])
    _add_output_options(
        parser, "DIR", "output directory, with a file seed-N.h5 for each run", required=True
    )


def _add_resume_arguments(parser: Parser) -> None:
    from flowsim.grokking.settings import GrokSettings

    parser.add_argument("file", help="run file, which is continued in place")
    parser.add_argument("--weights", metavar="FILE", help="continue from these weights instead")
    # The other settings are accepted too, so that the library can report why they cannot change.
    fields_by_name = {
        field.name: field
        for settings_class in (GrokSettings, Settings)
        for field in fields(settings_class)
    }
    for name, field in fields_by_name.items():
        help_text = field.metadata["help"] + (
            "" if name in Settings.get_names() else " (transformer)"
        )
        _add_option(parser, name, help_text if name in RESUMABLE_SETTINGS else argparse.SUPPRESS)


def _add_inspect_arguments(parser: Parser) -> None:
    _add_input_arguments(parser)
    _add_threshold_options(parser)
    parser.add_argument(
        "--wide-model", action="store_true", help="also check the wide model against this run"
    )
    _add_json_flag(parser)


def _add_predict_arguments(parser: Parser) -> None:
    _add_option(parser, "width", "number of neurons, up to 1e100 (default: inf)")
    # Accept the other settings too, so that the library can report why the model does not apply.
    for field in fields(Settings):
        help_text = f"{field.metadata['help']} (default: {field.default})"
        if field.name != "width":
            _add_option(
                parser,
                field.name,
                help_text if field.name in ("group", "tau") else argparse.SUPPRESS,
            )
    _add_threshold_options(parser, has_epsilon=False)
    parser.add_argument("--study", metavar="DIR", help="count growing neurons in this sweep's runs")
    _add_json_flag(parser)


def _add_plot_arguments(parser: Parser) -> None:
    _add_input_arguments(parser, is_multiple=True)
    _add_output_options(
        parser, "FILE", "figure to write: .png, .pdf, .svg, or .gif to animate", required=True
    )
    help_text = f"{PLOT_KINDS[0]} (default), {', '.join(PLOT_KINDS[1:])}; "
    help_text += "for a transformer: accuracy (default), commitment, ranks, loss"
    parser.add_argument("--kind", help=help_text)
    _add_option(
        parser, "neuron", "its index, for the kinds neuron and trajectory (default: the largest)"
    )
    _add_option(parser, "t", "time, for the kinds neuron and shares (default: the end)")
    _add_threshold_options(parser)


def _add_view_arguments(parser: Parser) -> None:
    parser.add_argument("file", nargs="+", help="run files, or the directory of a sweep or of runs")
    _add_output_options(parser, "FILE", "HTML file to write; without it the browser opens the page")
    _add_option(parser, "neuron", "index of the neuron to select (default: the largest)")
    _add_threshold_options(parser, has_epsilon=False)


def _add_export_arguments(parser: Parser) -> None:
    parser.add_argument("file", help="run file")
    _add_output_options(parser, "FILE", "CSV file to write", required=True)
    _add_threshold_options(parser, has_epsilon=False)


def _add_group_arguments(parser: Parser) -> None:
    parser.add_argument("spec", metavar="group", help=fields(Settings)[0].metadata["help"])
    _add_json_flag(parser)


def _add_analyze_arguments(parser: Parser) -> None:
    parser.add_argument("file", help="weights as .npz, .npy, safetensors, torch, pickle or a run")
    parser.add_argument("--group", help="needed unless the file has a table")
    _add_option(parser, "snapshot", "among several networks: a name or number (default: the last)")
    _add_option(
        parser, "product", "ab, or ba for weights that fit the transposed table (default: ab)"
    )
    for field in fields(Settings):
        if field.name in MODEL_SETTINGS:
            default = f" (default: the file's own, or else {field.default})"
            _add_option(parser, field.name, field.metadata["help"] + default)
    _add_threshold_options(parser)
    _add_json_flag(parser)


def _add_sweep_arguments(parser: Parser) -> None:
    parser.add_argument("study", help="TOML file of settings, in which a list is an axis")
    parser.add_argument("--out", metavar="DIR", help="output directory; its runs are kept")
    parser.add_argument("--workers", metavar="N", help="local processes (default: one per core)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster instead")
    _add_dry_run_flag(parser)


def _add_report_arguments(parser: Parser) -> None:
    parser.add_argument("directory", metavar="DIR", help="directory of a sweep")
    _add_option(parser, "format", "of the figures: png (default), pdf or svg")
    _add_threshold_options(parser)


def _add_grok_arguments(parser: Parser) -> None:
    from flowsim.grokking.settings import GrokSettings

    _add_settings(parser, GrokSettings)
    _add_output_options(parser, "FILE", "run file to write; without it only the summary is printed")


COMMANDS: dict[str, tuple[str, Callable[[Parser], None]]] = {
    "run": ("train one network, by default to t = ∞", _add_run_arguments),
    "resume": ("continue a run, or extend it to a later time", _add_resume_arguments),
    "inspect": ("print the results of a run", _add_inspect_arguments),
    "plot": ("draw a figure of runs, or of a sweep", _add_plot_arguments),
    "view": ("explore runs, or a sweep, in an interactive page", _add_view_arguments),
    "export": ("write one CSV row for each neuron of a run", _add_export_arguments),
    "group": ("print a group's classes and characters", _add_group_arguments),
    "analyze": ("measure weights that were trained anywhere", _add_analyze_arguments),
    "predict": ("predict the multiplicities at any width, up to infinity", _add_predict_arguments),
    "ensemble": ("train many seeds in one batch", _add_ensemble_arguments),
    "sweep": ("run a grid of settings, on this machine or a cluster", _add_sweep_arguments),
    "report": ("write the tables and figures of a sweep", _add_report_arguments),
    "grok": ("train a one-layer transformer until it groks", _add_grok_arguments),
}


def _add_settings(
    parser: Parser, settings_class: type[Options], excluded: Collection[str] = ()
) -> None:
    for field in fields(settings_class):
        if field.name not in excluded:
            default = "" if field.default is None else f" (default: {field.default})"
            _add_option(parser, field.name, field.metadata["help"] + default)


def _add_option(parser: Parser, name: str, help_text: str) -> None:
    escaped = help_text if help_text is argparse.SUPPRESS else help_text.replace("%", "%%")
    parser.add_argument("--" + name.replace("_", "-"), help=escaped)


def _add_output_options(
    parser: Parser, metavar: str, help_text: str, required: bool = False
) -> None:
    parser.add_argument("--out", metavar=metavar, required=required, help=help_text)
    parser.add_argument("--overwrite", action="store_true", help="replace existing output")


def _add_threshold_options(parser: Parser, has_epsilon: bool = True) -> None:
    _add_option(
        parser, "delta", f"a neuron is pure from a share of 1 − δ (default: {DEFAULT_DELTA})"
    )
    if has_epsilon:
        _add_option(
            parser,
            "epsilon",
            f"minimum spectral weight in the key set (default: {DEFAULT_EPSILON})",
        )


def _add_dry_run_flag(parser: Parser) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="only estimate time, memory and disk"
    )


def _add_input_arguments(parser: Parser, is_multiple: bool = False) -> None:
    help_text = "run file, or a training log: a table, console output, JSON, or a checkpoint"
    parser.add_argument(
        "file",
        nargs="+" if is_multiple else None,
        help="directory of runs, " * is_multiple + help_text,
    )
    section = parser.add_argument_group("training logs (by default, inferred from the file)")
    for name, help_text in CURVE_OPTIONS.items():
        action = "append" if name == "where" else "store"
        section.add_argument("--" + name.replace("_", "-"), action=action, help=help_text)


def _add_json_flag(parser: Parser) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
