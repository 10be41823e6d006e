"""Each mode's error on normal data against long double, on this machine's default devices."""

import numpy as np

import blockmm

MODES = {
    "float32": [{"precision": name} for name in ("full", "tf32", "fp16", "bf16")],
    "float64": [{"precision": name} for name in ("full", "fp64-emulated")],
}
STRASSEN = [{"strassen": 1}, {"strassen": 2}]
SIDE, DEPTH, EVERY = 512, 8192, 7


def errors(dtype: str, mode: dict) -> list[float]:
    """In one panel and in 64, of some rows and columns."""
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, dtype) for shape in ((SIDE, DEPTH), (DEPTH, SIDE)))
    expected = a[::EVERY].astype(np.longdouble) @ b[:, ::EVERY].astype(np.longdouble)
    results = (blockmm.matmul(a, b, tile=(SIDE, DEPTH // panels, SIDE), **mode) for panels in (1, 64))
    return [
        float(np.linalg.norm(found[::EVERY, ::EVERY] - expected) / np.linalg.norm(expected))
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
