"""Compute with real data, in the most hostile order that events allow, to expose what works only by luck.

By the seed, each stream is either *eager*, and runs work the moment that it may, or *lazy*, and runs it only
when the host waits for something that depends on it. A missing wait then gives wrong numbers. New memory is
filled with NaN, and calls that a real GPU would refuse, or that would stall its host, are errors.
"""

import random
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from blockmm.devices.bursts import is_in_burst
from blockmm.runtime.hardware import speed_test
from blockmm.util import system
from virtual_cuda.card import Allocation
from virtual_cuda.rules import (
    has_odd_pitch,
    hides_a_temporary,
    multiply_int8,
    require_32_bit_offsets,
    require_int8_rules,
    uses_tf32,
)
from virtual_cuda.runtime import Runtime
from virtual_cuda.tensors import (
    VirtualTensor,
    card_of,
    is_transfer,
    map_arguments,
    meta_results,
    tensors_in,
    unwrapped,
)

aten = torch.ops.aten
_POISON = 0xFF  # NaN in every float type
# The operations behind `item` and `nonzero`, which poll the GPU until it has caught up.
_SPINNING_WAITS = (aten._local_scalar_dense.default, aten.nonzero.default)


@dataclass(eq=False)
class _Work:
    """One entry in a stream's queue: an operation, a wait, or with neither the mark of an event."""

    stream: "_Stream"
    run: Callable[[], object] | None
    after: "_Work | None"  # the work of another stream that must be done first
    touches: Sequence[object]  # the tokens of the allocations that it uses, and the starts of pinned ranges
    finished_at: float | None = None


class _Stream:
    """A queue of work that runs in order: as early as it may if the stream is eager, and else as late."""

    def __init__(self, runtime, card, role):
        self.runtime = runtime
        self.card = card
        self.role = role
        self.is_eager = runtime.random.random() < 0.5
        self.queue = deque()

    def enqueue(self, run=None, after=None, touches=()):
        self.card.raise_if_failed()
        work = _Work(self, run, after, touches)
        with self.runtime.lock:
            self.queue.append(work)
            self.runtime.busy_streams.add(self)
            self.runtime.run_eager_streams()
        return work

    def can_run_eagerly(self):
        """Tell whether this stream is eager, and its next work waits for nothing unfinished."""
        after = self.queue[0].after
        return self.is_eager and (after is None or after.finished_at is not None)

    def run_next(self):
        """Run the oldest work, and first whatever it waits for on other streams."""
        work = self.queue[0]
        if work.after:
            work.after.stream.run_through(work.after)
        if work.run:
            work.run()
        self.queue.popleft()
        work.finished_at = time.perf_counter()
        # An event may keep this work for long, and must not keep its tensors or earlier work too.
        work.run = work.after = None
        if not self.queue:
            self.runtime.busy_streams.discard(self)

    def run_through(self, work):
        """Run the queue up to and including `work`, and no further."""
        while work.finished_at is None:
            self.run_next()

    def wait_event(self, event):
        # An event that was never recorded counts as complete.
        if event.work and self.runtime.honours_wait(self.role, event.work.stream.role):
            self.enqueue(after=event.work)

    def synchronize(self):
        raise AssertionError("this wait would spin a core")

    def finish(self):
        """Run all that is queued, for a test that waits for a whole GPU."""
        self.runtime.wait_for(self.enqueue())


class _Event:
    """A mark in a stream's queue, for which other streams and the host can wait."""

    def __init__(self, runtime, enable_timing=False, blocking=False):
        self.runtime = runtime
        self.is_blocking = blocking
        self.is_timed = enable_timing
        self.work = None

    def record(self, stream):
        self.work = stream.enqueue()

    def query(self):
        self.work.stream.card.raise_if_failed()
        return self.work.finished_at is not None

    def synchronize(self):
        assert self.is_blocking, "this wait would spin a core"
        if self.work and self.runtime.honours_wait("host", self.work.stream.role):
            self.runtime.wait_for(self.work)

    def elapsed_time(self, later):
        assert self.is_timed
        return (later.work.finished_at - self.work.finished_at) * 1000


class AdversarialCuda(Runtime):
    """The virtual CUDA of the tests, which records what blockmm did, and lets a test inject faults."""

    def __init__(self, cards, seed=0, drop=None, is_timed=False, **installation):
        """Make a runtime in which `seed` decides the streams that are eager.

        `drop` is a kind of wait to ignore, so that a test can show that it is needed. It is a pair of roles:
        who waits, which may be "host", and for whom. Times mean nothing here and products are real, so
        blockmm's speed test of each GPU is skipped unless `is_timed`.
        """
        super().__init__(cards, **installation)
        self.random = random.Random(seed)
        self.busy_streams = set()
        self._dropped_wait = drop
        self._is_timed = is_timed
        self._pinned_for_good = set()  # the ranges that a lost GPU could not unpin

        # What blockmm did, for tests to read.
        self.waits = set()  # every kind of wait, as `drop` names them
        self.transfers = 0
        self.synchronous_copies = 0  # the transfers that held the host up
        self.operations = set()
        self.kernels_by_stream = defaultdict(set)  # the operations that each role of stream ran
        self.products = 0
        self.odd_products = 0  # those with a matrix whose rows are not aligned
        self.violations = []  # faults that showed where nothing could be raised, such as in a finalizer

        # A test's hooks. The first may raise, and the second may damage the product.
        self.before_operation = lambda card, func: None
        self.after_product = lambda card, out: None

    def patches(self):
        patches = super().patches()
        patches[system] = {"allocate": self._watching_for_unmapping(system.allocate)}
        if not self._is_timed:
            patches[speed_test] = {"time_gpu": lambda lane, unit: {}}
        return patches

    def _watching_for_unmapping(self, allocate):
        """Wrap blockmm's allocator of host memory, so that dropping memory while it is pinned is noticed."""

        def on_unmapping(address):
            if address in self.pinned:
                self.violations.append("host memory was unmapped while it was pinned")

        def allocate_and_watch(nbytes):
            memory = allocate(nbytes)
            weakref.finalize(memory, on_unmapping, memory.ctypes.data).atexit = False
            return memory

        return allocate_and_watch

    def new_stream(self, card, role):
        return _Stream(self, card, role)

    def new_event(self, **options):
        return _Event(self, **options)

    def honours_wait(self, waiter, signaller):
        """Record that one role waits for another, and tell whether that kind of wait is to take effect."""
        self.waits.add((waiter, signaller))
        return (waiter, signaller) != self._dropped_wait

    def run_eager_streams(self):
        """Run the eager streams until each is empty or waits for a lazy one."""
        while stream := next(filter(_Stream.can_run_eagerly, list(self.busy_streams)), None):
            stream.run_next()

    def wait_for(self, work):
        """Make the host wait for some work, which runs that and all that it depends on."""
        assert not is_in_burst(), "this wait would hold up every other GPU"
        work.stream.card.raise_if_failed()
        with self.lock:
            work.stream.run_through(work)
            self.run_eager_streams()

    def _streams_using(self, memory):
        """Return the streams of working GPUs whose queued work `touches` this memory."""
        live = (stream for stream in list(self.busy_streams) if not stream.card.failure)
        return [stream for stream in live if any(memory in work.touches for work in list(stream.queue))]

    def on_free(self, allocation):
        # torch's allocator protects only the stream that a tensor was made on.
        if set(self._streams_using(allocation.token)) - {allocation.stream}:
            self.violations.append("device memory was freed while another stream had work queued on it")

    def unpin(self, address):
        with self.lock:
            if self._streams_using(address):
                self.violations.append("host memory was unpinned while a transfer was queued on it")
        if error := super().unpin(address):
            self._pinned_for_good.add(address)
        return error

    def _allocate(self, card, like):
        """Return a poisoned tensor on a GPU, with the shape and the type of `like`."""
        allocation = Allocation(self, card, like.numel() * like.element_size())
        inner = torch.empty_like(like, device="cpu")
        inner.untyped_storage().fill_(_POISON)
        return VirtualTensor(self, inner, allocation)

    def new_tensor(self, card, factory, args, kwargs):
        values = factory(*args, **kwargs)
        tensor = self._allocate(card, values)
        if factory.__name__ != "empty":
            inner = tensor.inner
            self.stream_on(card).enqueue(lambda: inner.copy_(values))
        return tensor

    def dispatch(self, func, args, kwargs):
        tensors = list(tensors_in(args, kwargs))
        card = next(filter(None, map(card_of, tensors)))
        self.before_operation(card, func)
        self.operations.add(str(func))
        stream = self.stream_on(card)
        touches = [tensor.allocation.token for tensor in tensors if card_of(tensor)]
        inner_args, inner_kwargs = map_arguments(unwrapped, args, kwargs)
        if is_transfer(func, tensors):
            into, source = inner_args[:2]
            is_download = card_of(args[0]) is None
            non_blocking = args[2:] == (True,)
            self._transfer(stream, into, source, is_download, non_blocking, touches)
            return args[0]
        # As in torch, a scalar tensor may be on any device.
        if any(card_of(tensor) is not card and tensor.dim() for tensor in tensors):
            raise AssertionError(f"{func} was given tensors on different devices")

        assert func not in _SPINNING_WAITS, f"{func} would spin a core until the card has caught up"
        assert not hides_a_temporary(func, args), f"{func} would allocate a large temporary of its own"

        self.kernels_by_stream[stream.role].add(str(func))
        run = self._kernel(card, func, inner_args, inner_kwargs)
        if func._schema.is_mutable:
            stream.enqueue(run, touches=touches)
            return kwargs.get("out", args[0])

        # The results are allocated now, and get their values only when the stream reaches this operation.
        shapes = meta_results(func, inner_args, inner_kwargs)
        is_single = isinstance(shapes, torch.Tensor)
        results = [self._allocate(card, like) for like in ([shapes] if is_single else shapes)]
        inners = [result.inner for result in results]

        def fill():
            for inner, values in zip(inners, [run()] if is_single else run(), strict=True):
                inner.copy_(values)

        stream.enqueue(fill, touches=touches + [result.allocation.token for result in results])
        return results[0] if is_single else tuple(results)

    def _transfer(self, stream, into, source, is_download, non_blocking, touches):
        """Queue a copy between the host and a GPU, and wait for it wherever torch would.

        A copy overlaps the host's work only if it was asked to, its host memory is pinned, and it needs no
        change of type or layout.
        """
        on_host = into if is_download else source
        pinned_range = self.pinned_range_at(on_host.data_ptr())
        if pinned_range:
            touches = [*touches, pinned_range]
        is_plain_copy = into.dtype == source.dtype and any(
            first.is_contiguous() and second.is_contiguous()
            for first, second in ((into, source), (into.t(), source.t()))
        )
        work = stream.enqueue(lambda: into.copy_(source), touches=touches)
        self.transfers += 1
        if into.numel() and not (non_blocking and pinned_range and is_plain_copy):
            self.synchronous_copies += 1
            self.wait_for(work)

    def _kernel(self, card, func, args, kwargs):
        """Check an operation as CUDA would when it is queued, and return the call that computes it later."""
        if func.overloadpacket is aten.sort:
            return lambda: _sort_as_cuda(*args, **kwargs)
        if func.overloadpacket is aten._int_mm:
            require_int8_rules(card, *args, kwargs["out"])
            return lambda: self.after_product(card, multiply_int8(card, *args, kwargs["out"]))
        if func.overloadpacket is aten.addmm:
            return self._addmm_kernel(card, args, kwargs)
        assert func.overloadpacket is not aten.mm or args[0].itemsize > 2, "it cannot accumulate in float32"
        return lambda: func(*args, **kwargs)

    def _addmm_kernel(self, card, args, kwargs):
        """Refuse the products that cuBLAS would, and return the call that multiplies with its rounding."""
        total, a, b, *out_dtype = args
        out = kwargs["out"]
        sums_in_fp16 = torch.backends.cuda.matmul.allow_fp16_accumulation
        if not (a.is_floating_point() or a.is_complex()):
            raise RuntimeError('"addmm_cuda" not implemented for integers')
        if a.dtype == torch.bfloat16 and card.capability < (8, 0):
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        if out_dtype and (not card.sums_halves_in_place or sums_in_fp16):
            raise RuntimeError("self and mat2 must have the same dtype")
        require_32_bit_offsets(a, b, out)
        assert a.dtype == b.dtype
        assert out_dtype or a.dtype == out.dtype
        is_tf32 = uses_tf32(card, a.dtype)  # by the switch as it is at the launch, and not when this runs
        self.products += 1
        self.odd_products += any(map(has_odd_pitch, (a, b, out)))

        def multiply():
            # Any thread may run this, and MKL's bits repeat only once torch has set its thread count there.
            torch.get_num_threads()
            left, right = (_to_tf32(operand) if is_tf32 else operand.to(out.dtype) for operand in (a, b))
            torch.addmm(total, left, right, beta=kwargs.get("beta", 1), out=out)
            self.after_product(card, out)

        return multiply

    def assert_clean(self):
        """Assert that no memory is left allocated or pinned, and that nothing worked only by luck."""
        assert self.violations == []
        assert self.pinned.keys() == self._pinned_for_good
        assert [card.allocated for card in self.cards] == [0] * len(self.cards)


def _sort_as_cuda(values, dim=-1, descending=False, stable=False):
    """Sort as a GPU does, where a NaN whose sign bit is set counts as less than everything."""
    keys = values
    if values.is_floating_point():
        keys = values.double().masked_fill(values.isnan() & values.signbit(), -torch.inf)
    order = keys.argsort(dim=dim, descending=descending, stable=True)
    return values.gather(dim, order), order


def _to_tf32(values):
    """Round float32 values to the eleven significant bits of TF32."""
    mantissa, exponent = torch.frexp(values)
    return torch.where(values.isfinite(), torch.ldexp((mantissa * 2048).round() / 2048, exponent), values)
