"""Print each mode's error on normal data against long double, on this machine's default devices."""

import numpy as np

import blockmm

MODES = {
    "float32": [{"precision": name} for name in ("full", "tf32", "fp16", "bf16")],
    "float64": [{"precision": name} for name in ("full", "fp64-emulated")],
}
STRASSEN = [{"strassen": 1}, {"strassen": 2}]
SIDE = 512
DEPTH = 8192
SAMPLE_STEP = 7  # only every seventh row and column is compared, since long double is slow


def errors(dtype: str, mode: dict) -> list[float]:
    """Return a mode's relative error with k in one panel, and with k in 64."""
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, dtype) for shape in ((SIDE, DEPTH), (DEPTH, SIDE)))
    expected = a[::SAMPLE_STEP].astype(np.longdouble) @ b[:, ::SAMPLE_STEP].astype(np.longdouble)
    results = (blockmm.matmul(a, b, tile=(SIDE, DEPTH // panels, SIDE), **mode) for panels in (1, 64))
    return [
        float(np.linalg.norm(found[::SAMPLE_STEP, ::SAMPLE_STEP] - expected) / np.linalg.norm(expected))
        for found in results
    ]


def main() -> None:
    print(f"{'':<40}{'1 panel':>10}{'64 panels':>12}")
    for dtype, modes in MODES.items():
        for mode in modes + STRASSEN:
            one, many = errors(dtype, mode)
            print(f"{dtype} {mode!s:<32}{one:>10.1e}{many:>12.1e}", flush=True)


if __name__ == "__main__":
    main()
