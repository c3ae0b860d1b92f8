"""Time flowsim against other solvers and the last release: `python -m benchmarks [SECTION ...]`."""

import argparse
import os
import pkgutil
import sys

from threadpoolctl import threadpool_info

from benchmarks import release

_BLAS_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would slow numpy, but not JAX
# Each function yields table rows. It is imported on use, since only some sections need JAX.
_SECTIONS = {
    "finite": "finite_time:compare_standard_sizes",
    "tail": "asymptotic:compare_asymptotic_phase",
    "shapes": "finite_time:compare_other_sizes",
    "release": "release:compare_with_release",
    "models": "models:compare_models",
    "save_at": "overheads:measure_save_at",
    "field": "overheads:measure_gradient",
    "width": "overheads:measure_width_scaling",
    "large": "overheads:measure_large_groups",
    "busy": "overheads:measure_cpu_contention",
    "saving": "overheads:measure_saving",
    "sweep": "overheads:measure_sweep_scaling",
    "settings": "overheads:measure_other_settings",
    "pilot": "models:compare_adam_pilot",
    "grokking": "transformer:compare_training_step",
}
_DEVICE_SECTIONS = ("finite", "tail")  # the only ones that take a device


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments, with `sections` checked and never empty."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"some of {', '.join(_SECTIONS)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--jobs",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help=f"shell patterns that select the jobs of `release`: {', '.join(release.JOB_NAMES)}",
    )
    arguments = parser.parse_args()
    available = list(_SECTIONS if arguments.device == "cpu" else _DEVICE_SECTIONS)
    if unknown := set(arguments.sections) - set(available):
        parser.error(f"unknown section {min(unknown)}; choose from {', '.join(available)}")
    for pattern in arguments.jobs:
        if not release.select_jobs([pattern]):
            parser.error(f"no job matches {pattern}; choose from {', '.join(release.JOB_NAMES)}")
    arguments.sections = arguments.sections or available
    return arguments


def main() -> None:
    """Print the selected sections as one Markdown table."""
    if any(name in os.environ for name in _BLAS_VARIABLES):
        environment = {k: v for k, v in os.environ.items() if k not in _BLAS_VARIABLES}
        os.execve(sys.executable, sys.orig_argv, environment)
    arguments = parse_arguments()
    kernels = {pool["architecture"] for pool in threadpool_info() if "architecture" in pool}
    print(f"BLAS kernel: {', '.join(sorted(kernels))}\n")
    print("| Work | flowsim | Baseline | Result | Check |\n" + "|---" * 5 + "|")
    section_arguments = {name: [arguments.device] for name in _DEVICE_SECTIONS}
    section_arguments["release"] = [arguments.jobs]
    for name in arguments.sections:
        run_section = pkgutil.resolve_name(f"benchmarks.{_SECTIONS[name]}")
        for row in run_section(*section_arguments.get(name, [])):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has Greek letters
    main()
