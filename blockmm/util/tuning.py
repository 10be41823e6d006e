"""The sizes and times at which blockmm changes its ways, gathered so that tests can shrink them.

Users never set these. A test lowers one to reach, with a tiny matrix, a path that real jobs take only
when they are large. A constant that no test needs to change stays beside the code that uses it.

A lane is one pipeline of work on one device, and a strip is the rows of a result that leave it together. A
schedule is an order of the result's tiles. Split-k cuts the inner dimension into ranges, and adds up their
products. A pass reads a matrix once, to multiply it by a block of vectors.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    # The search for a plan weighs between these numbers of schedules, which bounds the time that it takes.
    min_schedules: int = 24
    max_schedules: int = 1200
    # A shorter run would lose more by looking for other ways to the product than it could gain.
    min_seconds_to_try_alternatives: float = 0.5
    # Emulated float64 is suggested where it would be this many times as fast.
    min_speedup_to_suggest_emulation: float = 1.25
    # A slow plan is compared with plans that have these multiples of its host memory.
    larger_budget_factors: tuple[float, ...] = (1.25, 1.5, 2, 3, 4)

    # A search scans in this arithmetic ("int8", "bf16" or "tf32") even where that is slower.
    forced_scan: str | None = None
    # To rescore a pair takes as long as so many entries of a product in full precision.
    entries_per_rescored_pair: float = 300
    entries_per_rescored_pair_on_cpu: float = 65

    # A stage that was shorter, or a file that is smaller, says nothing about the hardware's rates.
    min_seconds_to_measure: float = 0.2
    min_bytes_to_measure: int = 32_000_000

    # A GPU lane pins three upload and two download buffers, so at most 296 MB. An upload then outlasts the
    # calls that queue it, and a download holds a usual strip whole, which is stored with no further copy.
    max_upload_buffer_bytes: int = 48_000_000
    max_download_buffer_bytes: int = 76_000_000
    # Libraries' kernels for larger matrices need 64-bit offsets. Those are little used, and so little tested.
    max_operand_entries: int = 2**31 - 1
    # With a shorter side, further calls for a product's ragged edges would cost more than tensor cores gain.
    min_side_to_align: int = 1024
    # A call may block in the driver, on a full queue or a GPU that hangs. It holds up other lanes this long.
    burst_lease_seconds: float = 0.05
    # The runs of one process take turns. A callback that has gone on for this long may be waiting for a run
    # on another thread, so one waiting run may then start out of turn.
    callback_stall_seconds: float = 0.5

    # Split-k saves its running sum after this many times as long as a save takes, so saving costs about 2%.
    work_per_save: float = 50
    # Checking the inputs before each record of the journal may take this long, plus a share of the run.
    input_check_seconds: float = 0.05
    # A cluster's task must be long beside the scheduler's delay, which is a fraction of a second.
    min_task_seconds: float = 5

    # The largest band of rows that a pass multiplies at once, on a GPU and on the CPU.
    max_band_bytes: int = 1 << 30
    max_band_bytes_on_cpu: int = 64 << 20
    # The longest side of a tile in the passes over a lazy product. On a CPU, longer panels leave the cache.
    max_fused_side: int = 1 << 16
    max_fused_side_on_cpu: int = 1 << 12

    # The SVD tries these multiples of the smallest block, and keeps at most so many blocks in its basis.
    svd_block_factors: tuple[float, ...] = (1.5, 2, 3, 4, 8)
    svd_max_blocks: int = 12
    svd_max_passes: int = 300
    svd_chunk_bytes: int = 50_000_000
    # Operations a second in LAPACK's factorisations.
    factorisation_rate: float = 1e10

    # The demo's result is a square of this side, and its inputs are twice as long in the other dimension.
    demo_side: int = 6144
    demo_budget_bytes: int = 150_000_000

    # The layout of a text table is told from this many characters at its start.
    text_head_characters: int = 4_000_000


TUNING = Tuning()
