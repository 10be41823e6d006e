"""Each mode's error on normal data against float64, on this machine's default devices."""

import numpy as np

import blockmm

MODES = [
    {"precision": "full"},
    {"strassen": 1},
    {"strassen": 2},
    {"precision": "tf32"},
    {"precision": "fp16"},
    {"precision": "bf16"},
]
SIDE, DEPTH = 512, 8192


def main() -> None:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in ((SIDE, DEPTH), (DEPTH, SIDE)))
    expected = a.astype(np.float64) @ b

    def error(mode: dict, panels: int) -> float:
        found = np.asarray(blockmm.matmul(a, b, tile=(SIDE, DEPTH // panels, SIDE), **mode))
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)

    print(f"{'':<24}{'1 panel':>10}{'512 panels':>12}")
    for mode in MODES:
        print(f"{mode!s:<24}{error(mode, 1):>10.1e}{error(mode, 512):>12.1e}", flush=True)


if __name__ == "__main__":
    main()
