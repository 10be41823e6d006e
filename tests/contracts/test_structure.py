"""The direction of imports, and the agreement of signatures, options and flags."""

import ast
import graphlib
import inspect
import re

import pytest

import blockmm
from blockmm.cli.commands import app
from blockmm.forms.base import Form
from blockmm.kernels.base import Kernel
from blockmm.metrics.base import Metric
from blockmm.options import DECLARATIONS, Options, options_of
from tests.support.helpers import ROOT

# As docs/architecture.md lists them. A part imports only from itself and from later lines.
LAYERS = [
    "__main__",
    "cli",
    "methods",
    "api",
    "algorithms",
    "execute",
    "cluster resume",
    "runtime",
    "product",
    "forms",
    "results",
    "lazy",
    "metrics",
    "store verification",
    "options",
    "formats kernels",
    "matrix",
    "devices expressions",
    "planning",
    "util",
    "errors",
]
RANKS = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}


def imports_within(package):
    """For each module, the package's modules that it imports, in functions too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        packages = {f"{name}.__init__" for name in names if name != package}
        graph[module] = (names | packages) & paths.keys()
    return graph


@pytest.mark.parametrize("package", ["blockmm", "benchmarks"])
def test_there_is_no_import_cycle(package):
    graph = imports_within(package)
    assert sum(map(len, graph.values())) > 20
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_downwards():
    for module, imported in imports_within("blockmm").items():
        part = module.split(".")[1]
        for other in {name.split(".")[1] for name in imported} - {part}:
            assert part == "__init__" or RANKS[part] < RANKS[other], f"{module} imports {other}"


def test_only_the_matrix_reaches_upwards_by_name():
    pattern = r'import_module\(.*"(blockmm\.[\w.]+)"'
    found = {
        path.name: re.findall(pattern, path.read_text()) for path in (ROOT / "blockmm").glob("*/**/*.py")
    }
    assert {name: modules for name, modules in found.items() if modules} == {"matrix.py": ["blockmm.methods"]}


@pytest.mark.parametrize("name", ["matmul", "topk", "threshold", "chain", "plan", "verify", "svd"])
def test_a_function_and_its_command_have_the_declared_options(name):
    function = getattr(blockmm, name)
    parameters = inspect.signature(function).parameters
    assert parameters.keys() & DECLARATIONS.keys() == options_of(name).keys()
    for parameter in parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        if parameter.name in DECLARATIONS:
            assert parameter.default in (None, getattr(Options, parameter.name))
    unplanned = {"overwrite", "verify", "progress", "trace"} if name == "plan" else set()
    assert parameters.keys() - unplanned <= {flag.name for flag in app.commands[name].params}


@pytest.mark.parametrize("contract", [Kernel, Form, Metric])
def test_a_contract_is_narrow(contract):
    members = {*dir(contract), *inspect.get_annotations(contract)}
    assert len({name for name in members if not name.startswith("_")}) <= 12


@pytest.mark.parametrize("part", ["planning", "runtime/tiles", "runtime/passes", "verification"])
def test_the_planner_the_lanes_and_the_verifier_name_no_feature(part):
    features = r"euclid|distance|cosine|correlation|top_?k|threshold|DenseForm|standardi[sz]|mean_?and_?scale"
    files = list((ROOT / "blockmm" / part).glob("*.py"))
    assert files
    assert not [path.name for path in files if re.search(features, path.read_text(), re.IGNORECASE)]


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'host_memory'"):
        blockmm.matmul("a.npy", "b.npy", host_memroy="1GB")
