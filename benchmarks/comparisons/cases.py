"""List the jobs that are compared, with each contender's settings and blockmm's targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.comparisons import formats, gpu_ceilings, neighbours, ours, peers, solvers
from benchmarks.trial import Trial


class Target(NamedTuple):
    """The aim that `contender` has `least` times the speed of `baseline`, or of the slowest of several."""

    baseline: str | tuple[str, ...]
    least: float = 1.0
    contender: str = "blockmm"

    @property
    def baselines(self) -> tuple[str, ...]:
        return (self.baseline,) if isinstance(self.baseline, str) else self.baseline


@dataclass(frozen=True)
class Case:
    """One job, the contenders that do it, and the targets for their speeds."""

    sides: tuple[int, int, int]  # rows, depth, columns
    host_memory: str | None
    contenders: dict[str, Callable[[Trial], None]]
    targets: tuple[Target, ...] = ()
    is_cold: bool = False  # whether the inputs are dropped from the page cache before each trial
    prepare: Callable[[Path], None] | None = None  # writes further inputs, from a.npy and b.npy
    runs_by_default: bool = True
    warms_up: bool = False  # whether each contender first runs a miniature of the job
    single_round: tuple[str, ...] = ()  # contenders for which one round is enough in a brief run

    def shrunk(self, factor: int) -> "Case":
        """Return the case with its sides divided by `factor`, but not below 64."""
        rows, depth, columns = (max(min(side, 64), side // factor) for side in self.sides)
        return replace(self, sides=(rows, depth, columns))

    @property
    def disk_bytes(self) -> int:
        """The space for the inputs, for copies of them, and for a peer's partial products."""
        rows, depth, columns = self.sides
        input_copies = 4 if self.prepare else 1
        result_copies = 4 if "cubed" in self.contenders else 1
        return 4 * (input_copies * (rows + columns) * depth + result_copies * rows * columns)


def _all_contenders(dask: peers.Chunks, cubed: peers.Chunks, torch: peers.Chunks) -> dict:
    """Return the contenders at a plain product, given the chunks for the three that need them."""
    return {
        "blockmm": ours.matmul,
        "NumPy in RAM": peers.numpy_in_ram,
        "NumPy on memmaps": peers.numpy_on_memmaps,
        "dask.array": partial(peers.dask_array, chunks=dask),
        "cubed": partial(peers.cubed_array, chunks=cubed),
        "dask.array by default": peers.dask_by_default,
        "cubed by default": peers.cubed_by_default,
        "torch loop": partial(peers.torch_loop, chunks=torch),
        "torch resident": gpu_ceilings.torch_resident,
    }


NEED_A_GPU = {"torch resident", "floor", "blockmm, one lane", "blockmm, four 10 GB lanes"}
# A product that is written to disk can be no faster than the slower of these.
_ARITHMETIC_OR_DISK = ("NumPy in RAM", "just the disk")
_SQUARE = (16_384,) * 3
_SVD = Case(
    (250_000, 2048, 20),
    "256MB",
    {
        "blockmm": solvers.blockmm_svd,
        "randomized_svd": solvers.randomized_svd,
        "svd_compressed": solvers.dask_svd_compressed,
        "svds": solvers.scipy_svds,
    },
    (Target("randomized_svd", 1.5),),
    prepare=solvers.write_known_spectrum,
    warms_up=True,
)
_NEIGHBOURS = Case(
    (100_000, 384, 64),
    "1GB",
    {
        "blockmm": neighbours.topk,
        "NumPy's product": neighbours.numpy_product,
        "Euclidean": partial(neighbours.topk, metric="euclidean"),
        "distinct queries": partial(neighbours.topk, queries="queries.npy"),
        "threshold": neighbours.threshold,
        "a tenth of the rows": partial(neighbours.topk, share=0.1),
        "faiss": neighbours.faiss_search,
        "faiss, Euclidean": partial(neighbours.faiss_search, metric="euclidean"),
        "faiss range_search": neighbours.faiss_range_search,
        "scikit-learn": neighbours.scikit_learn,
    },
    (
        Target("NumPy's product", 1 / 0.70),
        Target("NumPy's product", 1 / 0.70, "Euclidean"),
        Target("NumPy's product", 1 / 1.15, "distinct queries"),
        Target("a tenth of the rows", 1 / 100),
        Target("faiss", 3),
        Target("faiss range_search", 1, "threshold"),
    ),
    prepare=neighbours.write_queries,
    single_round=("faiss", "faiss range_search"),
)

_STRASSEN = {
    "NumPy in RAM": peers.numpy_in_ram,
    "Strassen 1": partial(ours.matmul, strassen=1),
    "blockmm": ours.matmul,
    "Strassen 2": partial(ours.matmul, strassen=2),
}
_STRASSEN_TARGETS = tuple(
    Target(baseline, least, f"Strassen {levels}")
    for levels in (1, 2)
    for baseline, least in (("blockmm", 1.05), ("NumPy in RAM", 1))
)
CASES = {
    "square": Case(
        _SQUARE,
        "1GB",
        _all_contenders((8192, 16_384, 8192), (8192, 16_384, 8192), (8192,) * 3)
        | {"Gram": ours.gram, "A B x": ours.chain},
        (Target("NumPy in RAM", 0.98), Target("dask.array"), Target("blockmm", 1.6, "Gram")),
        warms_up=True,
    ),
    "deep": Case(
        (2048, 262_144, 2048),
        "512MB",
        _all_contenders((2048, 32_768, 2048), (2048, 65_536, 2048), (2048, 16_384, 2048)),
        (Target("NumPy in RAM", 0.97), Target("dask.array"), Target("cubed")),
        warms_up=True,
    ),
    "wide": Case(
        (24_576, 384, 24_576),
        "512MB",
        _all_contenders((4096, 384, 4096), (4096, 384, 4096), (1024, 384, 24_576))
        | {"just the disk": partial(peers.just_the_disk, reads=False)},
        (Target(_ARITHMETIC_OR_DISK, 0.85), Target("dask.array"), Target("cubed")),
        warms_up=True,
    ),
    "projection": Case(
        (1_000_000, 512, 64),
        "512MB",
        _all_contenders((62_500, 512, 64), (125_000, 512, 64), (62_500, 512, 64))
        | {"just the disk": peers.just_the_disk},
        (Target(_ARITHMETIC_OR_DISK, 0.85),),
        warms_up=True,
        is_cold=True,
    ),
    "vector": Case(
        (250_000, 2048, 1),
        "256MB",
        {
            "blockmm": ours.times_vector,
            "centred": partial(ours.times_vector, is_centred=True),
            "centred, mean 1e4": partial(ours.times_vector, is_centred=True, inputs="-far.npy"),
            "NumPy on a memmap": peers.numpy_memmap_times_vector,
        },
        (
            Target("NumPy on a memmap", 0.40),
            Target("blockmm", 0.80, "centred"),
            Target("blockmm", 0.80, "centred, mean 1e4"),
        ),
        prepare=inputs.write_far_copy,
    ),
    "tiny": Case((3, 3, 3), None, {"blockmm": ours.in_memory}),
    "small": Case((512,) * 3, None, {"blockmm": ours.repeated_calls}),
    "modes": Case(
        _SQUARE,
        "2GB",
        {
            **_STRASSEN,
            "Strassen 2, uneven rows": partial(ours.uneven, strassen=2),
            "bf16": partial(ours.matmul, precision="bf16", tolerance=6e-3),
            "int8": ours.int8,
            "int8 on float units": ours.int8_on_float_units,
        },
        (
            *_STRASSEN_TARGETS,
            Target("blockmm", 1.4, "bf16"),
            Target("blockmm", 1, "int8"),
            Target("blockmm", 0.95, "int8 on float units"),
        ),
        prepare=inputs.write_int8_and_uneven_copies,
        single_round=("NumPy in RAM", "bf16", "int8"),
    ),
    "modes-float64": Case(
        _SQUARE,
        "2GB",
        {**_STRASSEN, "emulated": partial(ours.matmul, precision="fp64-emulated", tolerance=1e-13)},
        _STRASSEN_TARGETS,
        prepare=inputs.widen_inputs,
        single_round=("NumPy in RAM",),
        runs_by_default=False,
    ),
    "chunks": Case(
        _SQUARE,
        "1GB",
        {
            f"{layout} chunks": partial(ours.matmul, inputs=f"-{layout}.zarr")
            for layout in ("square", "rows", "columns")
        },
        tuple(Target("square chunks", 0.80, f"{layout} chunks") for layout in ("rows", "columns")),
        prepare=inputs.write_zarr_copies,
    ),
    "cluster": Case(
        _SQUARE,
        "2GB",
        {
            "blockmm": ours.on_two_workers,
            "blockmm, local": partial(ours.matmul, devices="cpu"),
            "dask.array": partial(peers.dask_array_on_two_workers, chunks=(4096, 16_384, 4096)),
        },
        (Target("blockmm, local", 0.85), Target("dask.array")),
    ),
    "neighbours": _NEIGHBOURS,
    "embeddings": replace(_NEIGHBOURS, sides=(30_522, 768, 64), prepare=neighbours.write_token_table),
    "parquet": Case(
        (50_000, 384, 64),
        "1GB",
        {
            "blockmm": partial(formats.topk, name="a.parquet"),
            "from .npy": partial(formats.topk, name="a.npy"),
        },
        (Target("from .npy", 1 / 1.2),),
        prepare=formats.write_parquet,
    ),
    "genotypes": Case(
        (5000, 100_000, 64),
        "1GB",
        {"blockmm": formats.relationships, "plink2": formats.plink_relationships},
        (Target("plink2"),),
        prepare=formats.write_genotypes,
        runs_by_default=False,
    ),
    "svd": _SVD,
    "svd-cold": replace(_SVD, is_cold=True),
    "operator": Case(
        (2000, 2000, 1),
        None,
        {
            "blockmm": partial(solvers.times_vector, is_operator=True),
            "NumPy in RAM": partial(solvers.times_vector, is_operator=False),
        },
    ),
    "queries": Case(
        (100, 384, 30_000),
        None,
        {"blockmm": solvers.blockmm_queries, "NumPy in RAM": solvers.numpy_queries},
        (Target("NumPy in RAM", 1 / 1.3),),
        prepare=solvers.write_corpus,
    ),
    "real": Case(
        (4096, 1_310_720, 4096),
        "2GB",
        {"blockmm": ours.command_line, "NumPy in RAM": peers.numpy_on_a_slice},
        (Target("NumPy in RAM", 0.97),),
        is_cold=True,
        runs_by_default=False,
    ),
    "gpu": Case(
        (32_768,) * 3,
        None,
        {
            "blockmm, one lane": partial(ours.matmul, devices="0"),
            "blockmm, four 10 GB lanes": partial(ours.matmul, devices="0,0,0,0", device_memory="10GB"),
            "floor": gpu_ceilings.floor,
            "torch loop": partial(peers.torch_loop, chunks=(16_384, 8192, 16_384)),
        },
        (Target("floor", 0.90, "blockmm, one lane"), Target("floor", 0.90, "blockmm, four 10 GB lanes")),
        runs_by_default=False,
    ),
}
