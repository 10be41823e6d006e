"""A stand-in for `torch.cuda`, NVML and torch's tensor factories, beneath blockmm's real CUDA back end.

It lets the code for GPUs be tested and timed on a machine that has none. There are two modes:

- `AdversarialCuda` computes with real data in the most hostile order that CUDA allows, to find missing waits.
- `PacedCuda` runs jobs of full size without data, and takes the time that given hardware would.

Make either from a list of `VirtualCard`s, and run blockmm within its `installed()` context.
"""

from virtual_cuda.adversarial import AdversarialCuda
from virtual_cuda.card import VirtualCard
from virtual_cuda.paced import PacedCuda

__all__ = ["AdversarialCuda", "PacedCuda", "VirtualCard"]
