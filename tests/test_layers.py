"""The layer order of pyproject.toml, for the calls that `lint-imports` cannot see."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    path: ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "flowsim").rglob("*.py")
}
LAZY_REFERENCE = re.compile(r"flowsim\.(\w+)[\w.]*:\w*")  # "module:name"


def read_layer_indices():
    """Return each package's index in the layer contract, where 0 is the top."""
    configuration = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    contracts = configuration["tool"]["importlinter"]["contracts"]
    (layers,) = [contract["layers"] for contract in contracts if contract["type"] == "layers"]
    return {name: index for index, layer in enumerate(layers) for name in layer.split(" | ")}


def get_package(path):
    return path.relative_to(ROOT / "flowsim").parts[0].removesuffix(".py")


def is_allowed(caller, callee):
    indices = read_layer_indices()
    return caller == callee or indices[caller] < indices[callee]


def find_lazy_references(tree):
    """Return the nodes of `tree` that are strings "module:name", with the package of each."""
    return {
        node: match[1]
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and (match := LAZY_REFERENCE.fullmatch(str(node.value)))
    }


def find_registries():
    """Return the lazy references of each `NAME = Registry(...)`, by name."""
    return {
        node.targets[0].id: find_lazy_references(node)
        for tree in MODULES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("Registry(")
    }


REGISTRIES = find_registries()
# Lookups through an alias, which a search for NAME[...] does not find.
INDIRECT_LOOKUPS = {name: {"network"} for name in ("ARCHITECTURES", "ACTIVATIONS", "LOSSES")}


def find_lookups(registry_name):
    """Return the packages that index the registry `registry_name`, or call a method of it."""
    return {
        get_package(path)
        for path, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Subscript | ast.Attribute)
        and ast.unparse(node.value).rpartition(".")[2] == registry_name
    } | INDIRECT_LOOKUPS.get(registry_name, set())


@pytest.mark.parametrize("name", REGISTRIES)
def test_registry_lookups_go_to_the_same_or_a_lower_layer(name):
    callers = find_lookups(name)
    callees = set(REGISTRIES[name].values())
    assert callers and callees
    assert not [(a, b) for a in callers for b in callees if not is_allowed(a, b)]


def test_every_lazy_reference_is_in_a_registry():
    registered = {node for references in REGISTRIES.values() for node in references}
    assert registered == {node for tree in MODULES.values() for node in find_lazy_references(tree)}


def test_only_experiments_looks_up_a_kind():
    assert find_lookups("EXPERIMENTS") == {"experiments"}


@pytest.mark.parametrize(
    ("statement", "unexpected"),
    [
        ("from flowsim.cli import main; main(['--help'])", {"numpy"}),
        ("flowsim.resume(flowsim.simulate('C2', width=2, until=1), until=2)", {"h5py", "torch"}),
    ],
)
def test_heavy_libraries_are_imported_only_when_needed(statement, unexpected):
    program = (
        f"import atexit, sys, flowsim; atexit.register(lambda: print(*sys.modules)); {statement}"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    imported = set(result.stdout.decode().splitlines()[-1].split())
    assert "flowsim.network.settings" in imported
    assert not imported & unexpected
