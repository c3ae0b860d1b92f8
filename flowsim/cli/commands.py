"""The handler of each command. Each imports only what it uses, to keep the startup fast."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import flowsim
from flowsim.cli.parser import CURVE_OPTIONS
from flowsim.support.errors import FlowsimError, InputError
from flowsim.support.options import (
    DEFAULT_DELTA,
    parse_key_threshold,
    parse_purity_threshold,
    parse_setting,
)
from flowsim.support.registry import MODEL_SETTINGS

_LOG_SUFFIXES = (  # a file with any other suffix is read as a run
    *(".csv", ".tsv", ".txt", ".dat", ".log", ".out", ".err", ".json", ".jsonl", ".ndjson"),
    *(".pt", ".pth", ".ckpt", ".tar", ".pkl", ".pickle", ".npz", ".npy"),
)


def _handle_run(dry_run: bool = False, **options: Any) -> None:
    _require_distinct_output(*map(options.get, ("out", "init", "group", "train_pairs")))
    if not dry_run:
        _report_run(flowsim.simulate(**options))
        return
    out = options.pop("out", None)
    overwrite = options.pop("overwrite", False)
    if out is not None:
        from flowsim.support.outputs import resolve_output_path

        resolve_output_path(out, overwrite)
    _print_text(flowsim.estimate(**options).describe())


def _handle_resume(file: str, **changes: Any) -> None:
    _report_run(flowsim.resume(file, **changes))


def _handle_grok(**options: Any) -> None:
    _require_distinct_output(options.get("out"), options.get("group"))
    _report_run(flowsim.grokking.grok(**options))


def _handle_ensemble(seeds: str, out: str, **options: Any) -> None:
    output_directory = Path(out).expanduser()
    is_new = not output_directory.is_dir()
    try:
        output_directory.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot make the directory {out}: {error.strerror}; choose another"
        ) from None
    try:
        runs = flowsim.ensemble(seeds=seeds, out=output_directory, **options)
    finally:
        if is_new:
            with suppress(OSError):
                output_directory.rmdir()  # succeeds only if nothing was written
    statuses = Counter(record.status for record in runs).most_common()
    _print_text(
        f"{len(runs):,} runs in {out}: "
        + ", ".join(f"{count:,} {name}" for name, count in statuses)
    )
    if failed := [record for record in runs if record.status == "failed"]:
        first_failure = failed[0]
        raise FlowsimError(
            f"{len(failed)} failed; seed {first_failure.settings.seed}: {first_failure.message}"
        )


def _handle_sweep(
    study: str, out: str | None = None, dry_run: bool = False, **options: Any
) -> None:
    if dry_run:
        if "scheduler" in options:
            raise InputError("--dry-run times this machine, not a cluster; leave --scheduler out")
        _print_text(flowsim.estimate_sweep(study, out, **options).describe())
        return
    if out is None:
        raise InputError("the following arguments are required: --out; see `flowsim sweep --help`")
    outcome = flowsim.sweep(study, out, **options)
    _print_text(outcome.describe())
    if outcome.failed:
        raise FlowsimError(f"{len(outcome.failed)} of the runs failed")


def _handle_report(directory: str, **thresholds: Any) -> None:
    _print_text(flowsim.report(directory, **thresholds))


def _handle_group(spec: str, as_json: bool = False) -> None:
    _print_result(flowsim.group(spec), as_json)


def _handle_predict(study: str | None = None, as_json: bool = False, **options: Any) -> None:
    if study is not None:
        from flowsim.studies.results import read_runs

        options["runs"] = read_runs(Path(study).expanduser())
    _print_result(flowsim.predict(**options), as_json)


def _handle_inspect(
    file: str, as_json: bool = False, wide_model: bool = False, **options: Any
) -> None:
    thresholds = _parse_thresholds(options)
    if curve := _read_curve(file, thresholds):
        if wide_model:
            raise InputError(f"{file} is a curve, and --wide-model needs a run; leave it out")
        _print_result(curve.metrics(), as_json)
    elif wide_model:
        record = flowsim.load(file)
        check = flowsim.check_wide_model(record)
        delta = thresholds.get("delta", DEFAULT_DELTA)
        if as_json:
            _print_text(
                _format_json(record.summary(**thresholds) | {"wide_model": check.summary(delta)})
            )
        else:
            _print_text(f"{record.describe(**thresholds)}\n\n{check.describe(delta)}")
    else:
        _print_result(flowsim.load(file, weights=False), as_json, **thresholds)


def _handle_analyze(file: str, as_json: bool = False, **options: Any) -> None:
    names = ("group", "snapshot", "product", *MODEL_SETTINGS)
    model = {name: options.pop(name) for name in names if name in options}
    thresholds = _parse_thresholds(options)
    _print_result(flowsim.analyze(file, **model), as_json, **thresholds)


def _handle_plot(file: list[str], out: str, **options: Any) -> None:
    _require_distinct_output(out, *file)
    options = _parse_thresholds(options)
    curve_options = {name: options.pop(name) for name in CURVE_OPTIONS if name in options}
    flowsim.plots.plot(
        [_read_curve(name, dict(curve_options)) or name for name in file], out, **options
    )


def _handle_view(file: list[str], out: str | None = None, **options: Any) -> None:
    _require_distinct_output(out, *file)
    page = flowsim.view(file, out, **options)
    if out is None:
        from flowsim.explorer.browser import open_in_browser, write_temporary_page

        path = write_temporary_page(page)
        print(path, flush=True)
        open_in_browser(path)


def _handle_export(file: str, out: str, **options: Any) -> None:
    from flowsim.analysis.export import export_neurons

    _require_distinct_output(out, file)
    options = _parse_thresholds(options)
    export_neurons(flowsim.load(file, weights=False), out, **options)


HANDLERS: dict[str, Callable[..., None]] = {
    "run": _handle_run,
    "resume": _handle_resume,
    "inspect": _handle_inspect,
    "plot": _handle_plot,
    "view": _handle_view,
    "export": _handle_export,
    "group": _handle_group,
    "analyze": _handle_analyze,
    "predict": _handle_predict,
    "ensemble": _handle_ensemble,
    "sweep": _handle_sweep,
    "report": _handle_report,
    "grok": _handle_grok,
}


def _read_curve(file: str, options: dict[str, Any]) -> Any:
    """Return the curve in `file`, or None for a run file. Remove its options from `options`."""
    from flowsim.importers.checkpoint_files import detect_format

    curve_options = {name: options.pop(name) for name in CURVE_OPTIONS if name in options}
    path = Path(file)
    is_run = path.suffix.lower() not in _LOG_SUFFIXES or detect_format(path) == "hdf5"
    if not curve_options and (is_run or path.is_dir()):
        return None
    pairs = [condition.partition("=") for condition in curve_options.pop("where", [])]
    where = {name.strip(): value.strip() for name, _, value in pairs}
    return flowsim.grokking.read_curve(file, where=where, **curve_options)


def _print_text(text: str) -> None:
    """Print `text` in one write, so that `head` cannot close the pipe before the newline."""
    print(text + "\n", end="")


def _print_result(result: Any, as_json: bool, **thresholds: float) -> None:
    _print_text(
        _format_json(result.summary(**thresholds)) if as_json else result.describe(**thresholds)
    )


def _format_json(summary: dict[str, Any]) -> str:
    return json.dumps(summary, indent=2, allow_nan=False)


def _report_run(record: Any) -> None:
    _print_text(record.describe())
    if record.status == "failed":
        raise FlowsimError(f"the run failed: {record.message}")


def _parse_thresholds(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with δ and ε parsed, so that an invalid one fails before a file is read."""
    parsers = {"delta": parse_purity_threshold, "epsilon": parse_key_threshold}
    names = parsers.keys() & options.keys()
    return options | {name: parse_setting(name, options[name], parsers[name]) for name in names}


def _require_distinct_output(out: str | None, *inputs: str | None) -> None:
    """Raise `InputError` if `out` is one of the files in `inputs`, even with --overwrite."""
    for source in inputs:
        try:
            is_same_file = (
                out and source and Path(out).expanduser().samefile(Path(source).expanduser())
            )
        except (OSError, RuntimeError):
            continue
        if is_same_file:
            raise InputError(f"{out} is an input of this command; choose another name for --out")
