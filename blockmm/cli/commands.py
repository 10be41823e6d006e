"""Define the subcommands of `blockmm`, most of which call the public function of the same name.

A command's docstring is its --help. Figures go to stdout, and everything else to stderr. Modules that need
torch are imported only inside the commands, so that --help and `info` answer at once.
"""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import click

import blockmm
from blockmm.cli.exits import say
from blockmm.cli.flags import OPERAND_FLAGS, Command, operand_flags
from blockmm.errors import BlockmmError, InputError, quoted
from blockmm.options import DECLARATIONS, Declaration, Options, options_of

FlagValues = dict[str, Any]  # the flags that were given, by the names of the corresponding keywords

_EXAMPLES = {
    "matmul": "a.npy b.npy c.zarr --devices 0-9 --host-memory 32GB",
    "plan": "70711x70711:float32 70711x70711:float32 --machine 10xRTX3080",
    "verify": "a.npy b.npy c.zarr",
    "chain": "a.npy b.npy x.npy y.npy",
    "topk": "x.parquet x.parquet near.csv --transpose-b -k 10 --metric cosine --exclude-self",
    "threshold": "genes.csv genes.csv edges.csv --transpose-b --metric correlation --minimum 0.9 --upper",
    "svd": "cohort.bed pca.zarr -k 10 --a-standardize",
    "info": "c.zarr --rows 100:110 --columns 0,5,7",
    "convert": "table.csv.gz table.npy --a-dtype float32",
    "devices": "--json",
    "demo": "--precision bf16",
}

_exclude_self = click.option("--exclude-self", is_flag=True, help="Never match a row with itself.")
_absolute = click.option("--absolute", is_flag=True, help="Compare absolute values.")
_upper = click.option("--upper", is_flag=True, help="Keep only entries above the diagonal: each pair once.")


@click.group(context_settings={"max_content_width": 110})
@click.version_option(blockmm.__version__, message="blockmm %(version)s")
def app() -> None:
    """Multiply dense matrices too large for a GPU or for RAM, file to file.

    A matrix is a file, file:name, folder, glob or URL. OUT is a zarr path or URL, or a .npy file; for topk
    and threshold, also a .csv, .tsv or .parquet file.
    """


def _command(
    flags: Mapping[str, Declaration], *arguments: str, is_quick: bool = False
) -> Callable[[Any], click.Command]:
    """Return a decorator that adds a function to `app`, with these flags and positional arguments."""

    def register(function: Any) -> click.Command:
        name = function.__name__
        # "\b" keeps click from rewrapping the paragraph.
        epilog = f"\b\nExample:\n  blockmm {name} {_EXAMPLES[name]}"
        params = [click.Argument([argument]) for argument in arguments]
        add_to_app = app.command(cls=Command, flags=flags, params=params, epilog=epilog, is_quick=is_quick)
        command: click.Command = add_to_app(function)
        return command

    return register


def _declared(*names: str) -> dict[str, Declaration]:
    return {name: DECLARATIONS[name] for name in names}


def _pop_operand_flags(side: str, options: FlagValues) -> FlagValues:
    """Remove the flags that describe one operand from `options`, and return them without their prefix."""
    given = [name for name in operand_flags(side) if name in options]
    return {name.removeprefix(f"{side}_"): options.pop(name) for name in given}


def _operand(side: str, path: str, options: FlagValues) -> object:
    """Return operand "a" or "b" as its flags describe it, and remove those flags from `options`."""
    keywords = _pop_operand_flags(side, options)
    # A switch is always among the options, as True or False. Other flags are there only if given.
    is_standardized = keywords.pop("standardize")
    missing = keywords.pop("missing", None)
    if is_standardized:
        return blockmm.open_matrix(path, **keywords).standardize(missing=missing)
    if missing is not None:
        raise InputError(f"--{side}-missing goes with --{side}-standardize: give both")
    return blockmm.open_matrix(path, **keywords) if keywords else path


def _operands(a: str, b: str | None, options: FlagValues) -> tuple[object, object]:
    """Return both operands, and leave in `options` only the keywords of the public function."""
    if b is not None:
        return _operand("a", a, options), _operand("b", b, options)
    if _pop_operand_flags("b", options) != {"standardize": False}:
        raise InputError("the --b-… flags describe B: give B and then OUT, or leave them out")
    return _operand("a", a, options), None


def _search(
    function: Callable[..., Any], a: str, b: str, out: str | None, options: FlagValues, **keywords: Any
) -> Any:
    """Call `topk` or `threshold`. If only two paths were given, they are the one matrix and OUT."""
    if out is None:
        if options.get("overwrite") and os.path.lexists(b) and not _is_search_result(b):
            raise InputError(f"{quoted(b)} is no earlier search, and is not replaced: if it is B, add OUT")
        return function(*_operands(a, None, options), b, **keywords, **options)
    return function(*_operands(a, b, options), out, **keywords, **options)


def _is_search_result(path: str) -> bool:
    """Tell an earlier OUT from a B after which OUT was forgotten, which --overwrite must not destroy."""
    from blockmm.results.selections import Entries, TopK

    try:
        return isinstance(blockmm.open_result(path), TopK | Entries)
    except BlockmmError:
        return False


def _print_json(figures: dict[str, Any]) -> None:
    print(json.dumps(figures, indent=2))


def _print(readable: object, figures: dict[str, Any], as_json: bool) -> None:
    """Print the same facts either for a person or as JSON."""
    if as_json:
        _print_json(figures)
    else:
        print(readable)


def _summarise(result: Any, as_json: bool) -> None:
    """Describe a result and its run on stderr, and print the run's figures if JSON was asked for."""
    say(f"{repr(result).strip('<>')}\n{result.stats!r}")
    if as_json:
        _print_json(result.stats.as_dict())


@_command(options_of("matmul") | OPERAND_FLAGS, "a", "b", "out")
def matmul(a: str, b: str, out: str, options: FlagValues, as_json: bool) -> None:
    """Compute A @ B. After an interruption, run the same command again to resume."""
    left, right = _operands(a, b, options)
    _summarise(blockmm.matmul(left, right, out, **options), as_json)


_PLAN_FLAGS = {
    name: declared
    for name, declared in options_of("plan").items()
    if name not in ("overwrite", "verify", "progress", "trace")
}


@_command(_PLAN_FLAGS | OPERAND_FLAGS, "a")
@click.argument("b", required=False)
@click.argument("out", required=False)
@click.option("--machine", metavar="NAME", help="Plan for another machine, such as 10xRTX3080.")
@click.option("-k", "--k", type=int, help="Plan topk, with this k.")
@click.option("--minimum", type=float, help="Plan threshold, with this minimum.")
@click.option("--maximum", type=float, help="Plan threshold, with this greatest distance.")
@_exclude_self
@_absolute
@_upper
def plan(a: str, b: str | None, options: FlagValues, as_json: bool, **keywords: Any) -> None:
    """Predict a run's memory and time, without computing anything.

    A and B may also be descriptions, such as 70711x70711:float32. Without B, it plans a search of A.
    """
    left, right = _operands(a, b, options)
    decided = blockmm.plan(left, right, **keywords, **options)
    _print(decided, decided.as_dict(), as_json)


@_command(options_of("verify") | OPERAND_FLAGS, "a", "b", "c")
def verify(a: str, b: str, c: str, options: FlagValues, as_json: bool) -> None:
    """Check that C is A @ B, at the cost of reading the files."""
    left, right = _operands(a, b, options)
    report = blockmm.verify(left, right, c, **options)
    _print(report, asdict(report), as_json)


@_command(options_of("chain"))
@click.argument("matrices", nargs=-1, required=True, metavar="A B ...")
@click.argument("out")
def chain(matrices: tuple[str, ...], out: str, options: FlagValues, as_json: bool) -> None:
    """Multiply several matrices in the cheapest order."""
    result = blockmm.chain(matrices, out, **options)
    say(f"Order: {result.plan.order}")
    _summarise(result, as_json)


@_command(options_of("topk") | OPERAND_FLAGS, "a")
@click.argument("b", metavar="[B] OUT")
@click.argument("out", required=False, metavar="")
@click.option("-k", "--k", type=int, required=True, help="How many entries to keep of each row.")
@_exclude_self
@_absolute
def topk(a: str, options: FlagValues, as_json: bool, **keywords: Any) -> None:
    """Keep the k best entries in each row of A @ B.

    The best are the largest, or with --metric euclidean the smallest. Without B, it searches A itself.
    """
    _summarise(_search(blockmm.topk, a, options=options, **keywords), as_json)


@_command(options_of("threshold") | OPERAND_FLAGS, "a")
@click.argument("b", metavar="[B] OUT")
@click.argument("out", required=False, metavar="")
@click.option("--minimum", type=float, help="The least value to keep.")
@click.option("--maximum", type=float, help="The greatest distance to keep, with --metric euclidean.")
@_absolute
@_upper
def threshold(a: str, options: FlagValues, as_json: bool, **keywords: Any) -> None:
    """Keep the entries of A @ B that reach a minimum.

    With --metric euclidean, it keeps the distances within a maximum. Without B, it searches A itself.
    """
    _summarise(_search(blockmm.threshold, a, options=options, **keywords), as_json)


@_command(options_of("svd") | operand_flags("a"))
@click.argument("x", metavar="A")
@click.argument("out")
@click.option("-k", "--k", type=int, required=True, help="How many singular values to find.")
@click.option("--tol", type=float, help="Stop when each singular value's relative residual is below this.")
@click.option("--seed", type=int, default=0, help="The seed of the random start. Default: 0.")
def svd(x: str, options: FlagValues, as_json: bool, **keywords: Any) -> None:
    """Find the largest singular values and their vectors. With --a-standardize it is PCA.

    OUT is a zarr group.
    """
    matrix = _operand("a", x, options)
    factors = blockmm.svd(matrix, **keywords, **options)
    _summarise(factors, as_json=False)
    figures = {"s": factors.s.tolist(), "residuals": factors.residuals.tolist(), "passes": factors.passes}
    lines = (
        f"{value:<14.7g}± {residual:.1e}"
        for value, residual in zip(factors.s, factors.residuals, strict=True)
    )
    _print("\n".join(lines), factors.stats.as_dict() | figures, as_json)


_INFO_FLAGS = {
    name: declared
    for name, declared in operand_flags("a").items()
    if name not in ("a_standardize", "a_missing")
}


@_command(_INFO_FLAGS, "path", is_quick=True)
@click.option("--rows", metavar="WHICH", help="The rows to show. Default: the first few.")
@click.option("--columns", metavar="WHICH", help="The columns to show. Default: the first few.")
def info(path: str, rows: str | None, columns: str | None, options: FlagValues, as_json: bool) -> None:
    """Show an input, a result or an unfinished run. It gives the shape, the type and some values.

    WHICH is a range such as 100:110 (from 0, and without its end), positions such as 0,5,7, or labels such as
    TP53,BRCA1. Put a label that looks like a number or a range in double quotes, as in '"1001"'.
    """
    from blockmm.cli.info import format_facts, gather_facts
    from blockmm.cli.preview import Part
    from blockmm.formats.keywords import request_for

    request = request_for(**_pop_operand_flags("a", options))
    facts = gather_facts(path, request, Part.parse(rows, columns))
    _print(format_facts(facts), facts, as_json)


_CONVERT_FLAGS = _declared("host_memory", "chunks", "compressor", "zarr_format", "overwrite", "progress")


@_command(_CONVERT_FLAGS | operand_flags("a"), "source", "out")
def convert(source: str, out: str, options: FlagValues, as_json: bool) -> None:
    """Store any matrix as zarr or .npy, with its labels."""
    from blockmm.algorithms.convert import convert

    matrix = blockmm.open_matrix(_operand("a", source, options))
    convert(matrix, out, Options.parse(options))
    result = blockmm.open_result(out)
    say(repr(result).strip("<>"))
    if as_json:
        _print_json({"shape": result.shape, "dtype": result.dtype.name})


@_command({})
def devices(options: FlagValues, as_json: bool) -> None:
    """List the GPUs, memory and cores that this process may use."""
    from blockmm.cli.inventory import describe_inventory, take_inventory

    inventory = take_inventory()
    _print(describe_inventory(inventory), inventory, as_json)


@_command(_declared("devices", "precision", "strassen", "progress"))
@click.option("--folder", metavar="PATH", default=".", help="Where the demo's 800 MB of files go.")
def demo(folder: str, options: FlagValues, as_json: bool) -> None:
    """Try blockmm on temporary files. They are several times larger than the memory that it may use."""
    from blockmm.cli.demo import run_demo

    run_demo(folder, options, lambda result: _summarise(result, as_json))
