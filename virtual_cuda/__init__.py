"""A stand-in for `torch.cuda`, NVML and torch's tensor factories, beneath the real CUDA back end."""

from virtual_cuda.adversarial import AdversarialCuda
from virtual_cuda.paced import PacedCuda
from virtual_cuda.runtime import VirtualCard

__all__ = ["AdversarialCuda", "PacedCuda", "VirtualCard"]
