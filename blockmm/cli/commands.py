"""The commands. Each mirrors a public function."""

import json as json_format
from dataclasses import asdict
from typing import Annotated, Any

import typer

import blockmm
from blockmm.cli.conduct import say
from blockmm.cli.flags import HEADERLESS, with_flags
from blockmm.options import DenseOptions, MatmulOptions, PairOptions, VerifyOptions

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

A = Annotated[
    str, typer.Argument(metavar="A", help="The left matrix: a file, file:name, folder, glob or URL.")
]
B = Annotated[str, typer.Argument(metavar="B", help="The right matrix.")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="The result: a zarr path or URL, or a .npy file.")]
Group = Annotated[str, typer.Argument(metavar="OUT", help="The result: the path or URL of a zarr group.")]
ExcludeSelf = Annotated[bool, typer.Option("--exclude-self", help="Never choose the diagonal.")]
Absolute = Annotated[bool, typer.Option("--absolute", help="Compare magnitudes.")]
Upper = Annotated[bool, typer.Option("--upper", help="Keep only entries above the diagonal: each pair once.")]

_PLANNED = [
    name for name in MatmulOptions.__annotations__ if name not in ("overwrite", "verify", "progress", "trace")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"blockmm {blockmm.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Multiply dense matrices too large for a GPU or for RAM, file to file."""


def _operands(a: str, b: str, options: dict[str, Any]) -> list[object]:
    """Takes the flags that describe headerless files out of `options`."""
    operands: list[object] = []
    for side, source in (("a", a), ("b", b)):
        layout = {name[2:]: options.pop(name) for name in HEADERLESS if name[0] == side and name in options}
        operands.append(blockmm.open_matrix(source, **layout) if layout else source)
    return operands


def _print(value: object, figures: dict[str, Any], as_json: bool) -> None:
    print(json_format.dumps(figures, indent=2) if as_json else value)


def _summarise(result: Any, as_json: bool) -> None:
    say(f"{repr(result).strip('<>')}\n{result.stats!r}")
    if as_json:
        _print(None, result.stats.as_dict(), as_json)


@app.command()
@with_flags(*MatmulOptions.__annotations__, *HEADERLESS)
def matmul(a: A, b: B, out: Out, json: bool, **options: Any) -> None:
    """Compute A @ B. Run it again to go on after an interruption."""
    left, right = _operands(a, b, options)
    _summarise(blockmm.matmul(left, right, out, **options), json)


@app.command()
@with_flags(*_PLANNED, *HEADERLESS)
def plan(
    a: Annotated[
        str, typer.Argument(metavar="A", help="A matrix, or a description such as 70711x70711:float32.")
    ],
    b: B,
    out: Annotated[
        str | None, typer.Argument(metavar="[OUT]", help="The result. Default: a zarr array.")
    ] = None,
    machine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Plan for one such as 10xRTX3080.")
    ] = None,
    k: Annotated[int | None, typer.Option("--k", "-k", help="Plan topk.")] = None,
    minimum: Annotated[float | None, typer.Option(help="Plan threshold.")] = None,
    exclude_self: ExcludeSelf = False,
    absolute: Absolute = False,
    upper: Upper = False,
    *,
    json: bool,
    **options: Any,
) -> None:
    """Show the tiling, memory, traffic and predicted time, without computing anything."""
    left, right = _operands(a, b, options)
    options |= {"exclude_self": exclude_self, "absolute": absolute, "upper": upper}
    decided = blockmm.plan(left, right, out, machine=machine, k=k, minimum=minimum, **options)
    _print(decided, decided.as_dict(), json)


@app.command()
@with_flags(*VerifyOptions.__annotations__, *HEADERLESS)
def verify(
    a: A,
    b: B,
    c: Annotated[str, typer.Argument(metavar="C", help="The result to check.")],
    json: bool,
    **options: Any,
) -> None:
    """Check that C is A @ B, at the cost of reading the files."""
    left, right = _operands(a, b, options)
    report = blockmm.verify(left, right, c, **options)
    _print(report, asdict(report), json)


@app.command()
@with_flags(*DenseOptions.__annotations__)
def chain(
    matrices: Annotated[list[str], typer.Argument(metavar="A B ...", help="The factors, in order.")],
    out: Out,
    json: bool,
    **options: Any,
) -> None:
    """Multiply several matrices in the cheapest order."""
    result = blockmm.chain(matrices, out, **options)
    say(f"Order: {result.plan.order}")
    _summarise(result, json)


@app.command()
@with_flags(*PairOptions.__annotations__, *HEADERLESS)
def topk(
    a: A,
    b: B,
    out: Group,
    k: Annotated[int, typer.Option("--k", "-k", help="How many entries to keep of each row.")],
    exclude_self: ExcludeSelf = False,
    *,
    json: bool,
    **options: Any,
) -> None:
    """Keep the largest entries of each row of A @ B."""
    left, right = _operands(a, b, options)
    _summarise(blockmm.topk(left, right, out, k=k, exclude_self=exclude_self, **options), json)


@app.command()
@with_flags(*PairOptions.__annotations__, *HEADERLESS)
def threshold(
    a: A,
    b: B,
    out: Group,
    minimum: Annotated[float, typer.Option(help="The least value to keep.")],
    absolute: Absolute = False,
    upper: Upper = False,
    *,
    json: bool,
    **options: Any,
) -> None:
    """Keep the entries of A @ B that reach a minimum."""
    left, right = _operands(a, b, options)
    _summarise(
        blockmm.threshold(left, right, out, minimum=minimum, absolute=absolute, upper=upper, **options), json
    )


@app.command()
@with_flags()
def devices(json: bool) -> None:
    """List the GPUs, memory and cores that this process may use."""
    from blockmm.cli.inventory import describe_inventory, take_inventory

    inventory = take_inventory()
    _print(describe_inventory(inventory), inventory, json)


@app.command()
@with_flags("devices", "precision", "strassen", "progress")
def demo(
    folder: Annotated[str, typer.Option(metavar="PATH", help="Where the demo's 800 MB of files go.")] = ".",
    *,
    json: bool,
    **options: Any,
) -> None:
    """Make inputs several times the memory budget, multiply them, check the result and clean up."""
    from blockmm.cli.demo import run_demo

    run_demo(folder, options, lambda result: _summarise(result, json))
