"""Everything public has a NumPy-style docstring that is complete, with an example that is right."""

import doctest
import inspect
import re

import numpy as np
import pytest

import blockmm
from blockmm.algorithms.operator import Operator
from blockmm.matrix.matrix import Matrix
from blockmm.options import options_of
from blockmm.planning.plan import Plan
from blockmm.results.dense import Result
from blockmm.results.factors import Factors
from blockmm.results.selections import Entries, TopK
from blockmm.results.stats import Stats
from blockmm.verification.report import Verification

# The methods and properties that docs/reference.md makes public. Their classes have others, which are not.
OF_EVERY_RESULT = "row_labels column_labels to_pandas to_xarray"
MEMBERS = {
    Matrix: "shape dtype T row_labels column_labels mean scale __getitem__ __matmul__ __rmatmul__ "
    "conj map standardize describe save pairwise",
    Operator: "gram stats close dot matmat rmatmat",
    Result: f"{OF_EVERY_RESULT} shape dtype __getitem__ to_torch to_dask",
    TopK: f"{OF_EVERY_RESULT} __getitem__ to_scipy",
    Entries: f"{OF_EVERY_RESULT} __getitem__ to_scipy",
    Factors: OF_EVERY_RESULT,
    Plan: "",
    Stats: "",
    Verification: "",
}
FUNCTIONS = list(filter(inspect.isfunction, (getattr(blockmm, name) for name in blockmm.__all__)))
# This is a dict so that a member which several classes inherit is tested once.
PUBLIC = {
    **{function: function.__name__ for function in FUNCTIONS},
    **{cls: cls.__name__ for cls in MEMBERS},
    **{getattr(cls, name): f"{cls.__name__}.{name}" for cls in MEMBERS for name in MEMBERS[cls].split()},
}


def sections_of(documented):
    """Return the text under each heading of a docstring."""
    _, *parts = re.split(r"^(.+)\n-{3,}\n", inspect.getdoc(documented) or "", flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def names_in(section):
    """Return the names in a section's entries, which are lines such as "a, b : type" above indented text."""
    entries = re.findall(r"^\*?(\w[\w, ]*?)(?: : .+)?\n {4}\S", section, flags=re.MULTILINE)
    return [name for entry in entries for name in entry.split(", ")]


@pytest.mark.parametrize("documented", PUBLIC, ids=PUBLIC.values())
def test_it_has_an_example_that_gives_what_it_shows(documented):
    text = sections_of(documented)["Examples"]
    # As in NumPy's own docstrings, `np` is taken to be imported.
    example = doctest.DocTestParser().get_doctest(text, {"np": np}, PUBLIC[documented], None, None)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not failed, "".join(report)
    assert attempted > 1  # more than the import


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, PUBLIC)), ids=PUBLIC.get)
def test_each_parameter_is_explained_once_and_so_is_the_result(function):
    sections = sections_of(function)
    signature = inspect.signature(function)
    options = names_in(sections.get("Other Parameters", ""))
    explained = names_in(sections.get("Parameters", "")) + options
    assert sorted(explained) == sorted(signature.parameters.keys() - {"self"})
    assert options == list(options_of(function.__name__))
    assert ("Returns" in sections) == (signature.return_annotation is not None)
