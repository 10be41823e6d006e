"""Imitate one GPU: its model, its faults, and its memory as torch's caching allocator manages that."""

import uuid
from dataclasses import dataclass, field

import torch

from blockmm.util.geometry import round_up

_ALLOCATION_GRANULE = 512  # torch rounds every allocation up to a multiple of this many bytes


@dataclass(eq=False)
class Block:
    """Memory that torch took from a GPU in one piece. It stays cached when its tensors are dropped."""

    stream: object  # the only one whose allocations may use it
    size: int
    used: int = 0

    @property
    def free(self):
        return self.size - self.used


@dataclass(eq=False)
class VirtualCard:
    """One GPU. A test sets the first group of fields, even during a run, and may read the last."""

    capacity: int = 10**10
    model: str = "NVIDIA GeForce RTX 3080"
    capability: tuple[int, int] = (8, 6)
    taken: int = 0  # the bytes that other processes hold, as NVML shows
    taken_unseen: int = 0  # further bytes that they took after NVML was asked
    load: int = 0  # NVML's utilisation, in percent
    exclusive: bool = False  # whether it is in the compute mode that admits only one process
    speed: float = 1.0  # as a share of the hardware's rates, in the paced mode
    forces_tf32: bool = False  # as NVIDIA_TF32_OVERRIDE does
    sums_halves_in_place: bool = True  # whether `addmm` takes 16-bit operands with float32 sums
    saturates_int8: bool = False  # a fault: its int8 products are clipped to 16 bits
    failure: str | None = None  # the error that every call raises
    # blockmm remembers self-tests and streams by this, so a GPU that has run must not join another runtime.
    uuid: str = field(default_factory=lambda: str(uuid.uuid4()))

    allocated: int = 0  # the bytes in live tensors
    peak: int = 0  # the most of those so far
    has_context: bool = False
    blocks: list = field(default_factory=list)  # that torch's allocator holds

    @property
    def reserved(self):
        """The bytes that torch's allocator holds, in use or cached."""
        return sum(block.size for block in list(self.blocks))

    def empty_cache(self):
        """Give back the blocks that hold no tensor."""
        self.blocks[:] = [block for block in self.blocks if block.used]

    def block_for(self, nbytes, stream):
        """Choose as torch's allocator does: the cached block of that stream that fits best, or a new one."""
        fitting = [block for block in self.blocks if block.stream is stream and block.free >= nbytes]
        if fitting:
            return min(fitting, key=lambda block: block.free)
        available = self.capacity - self.taken - self.taken_unseen
        if self.reserved + nbytes > available:
            self.empty_cache()
        if self.reserved + nbytes > available:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        block = Block(stream, nbytes)
        self.blocks.append(block)
        return block

    def raise_if_failed(self):
        if self.failure:
            raise RuntimeError(f"CUDA error: {self.failure}\nCompile with TORCH_USE_CUDA_DSA for more.")


class Allocation:
    """The storage of a tensor and its views, which counts against its GPU until the last one is dropped."""

    def __init__(self, runtime, card, nbytes):
        self.runtime = runtime
        self.card = card
        self.nbytes = 0  # until the allocation has succeeded
        # Queued work names the memory that it uses by this, which does not keep the allocation alive.
        self.token = object()
        self.stream = runtime.stream_on(card)
        nbytes = round_up(nbytes, _ALLOCATION_GRANULE)
        with runtime.lock:
            runtime.before_allocation(card)
            if not nbytes:
                return
            self.block = card.block_for(nbytes, self.stream)
            self.block.used += nbytes
            self.nbytes = nbytes
            card.allocated += nbytes
            card.peak = max(card.peak, card.allocated)

    def resize_(self, nbytes):
        """Free the memory at once, as `UntypedStorage.resize_(0)` does."""
        assert nbytes == 0
        with self.runtime.lock:
            if self.nbytes:
                self.runtime.on_free(self)
                self.card.allocated -= self.nbytes
                self.block.used -= self.nbytes
                self.nbytes = 0

    def __del__(self):
        self.resize_(0)
