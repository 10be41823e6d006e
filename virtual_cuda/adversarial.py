"""Real data, in the most hostile order that events allow.

By the seed, each stream is either eager, and runs work the moment that it may, or lazy, and runs it only
when the host waits for something that depends on it. A missing wait then gives wrong numbers.
"""

import random
import time
import weakref
from collections import defaultdict, deque
from types import SimpleNamespace

import torch

from blockmm.devices.bursts import is_in_burst
from blockmm.runtime.hardware import speed_test
from blockmm.util import system
from virtual_cuda.runtime import (
    Allocation,
    Runtime,
    VirtualTensor,
    card_of,
    has_odd_pitch,
    hides_a_temporary,
    mapped,
    multiply_int8,
    require_32_bit_offsets,
    require_int8_rules,
    results_like,
    tensors_in,
    uses_tf32,
)

aten = torch.ops.aten
_POISON = 0xFF  # NaN in every float type
_SPINNING_WAITS = (aten._local_scalar_dense.default, aten.nonzero.default)


class _Stream:
    def __init__(self, runtime, card, role):
        self.runtime, self.card, self.role = runtime, card, role
        self.is_eager = runtime.random.random() < 0.5
        self.queue = deque()

    def enqueue(self, run=None, after=None, touches=()):
        self.card.check()
        work = SimpleNamespace(stream=self, run=run, after=after, touches=touches, time=None)
        with self.runtime.lock:
            self.queue.append(work)
            self.runtime.busy.add(self)
            self.runtime.run_eager_streams()
        return work

    def run_next(self):
        work = self.queue[0]
        if work.after:
            work.after.stream.run_through(work.after)
        if work.run:
            work.run()
        self.queue.popleft()
        work.time, work.run, work.after = time.perf_counter(), None, None
        if not self.queue:
            self.runtime.busy.discard(self)

    def run_through(self, work):
        while work.time is None:
            self.run_next()

    def wait_event(self, event):
        # An event that was never recorded counts as complete.
        if event.work and self.runtime.honours(self.role, event.work.stream.role):
            self.enqueue(after=event.work)

    def synchronize(self):
        raise AssertionError("this wait would spin a core")

    def finish(self):
        """Run all that is queued, for a test that waits for a whole card."""
        self.runtime.wait_for(self.enqueue())


class _Event:
    def __init__(self, runtime, enable_timing=False, blocking=False):
        self.runtime, self.is_blocking, self.is_timed, self.work = runtime, blocking, enable_timing, None

    def record(self, stream):
        self.work = stream.enqueue()

    def query(self):
        self.work.stream.card.check()
        return self.work.time is not None

    def synchronize(self):
        assert self.is_blocking, "this wait would spin a core"
        if self.work and self.runtime.honours("host", self.work.stream.role):
            self.runtime.wait_for(self.work)

    def elapsed_time(self, later):
        assert self.is_timed
        return (later.work.time - self.work.time) * 1000


class AdversarialCuda(Runtime):
    def __init__(self, cards, seed=0, drop=None, is_timed=False, **installation):
        """`drop` is a kind of wait, (who waits, for whom), that is to be ignored.

        Times mean nothing here, and products are real, so cards' speed is tried only if `is_timed`.
        """
        super().__init__(cards, **installation)
        self._is_timed = is_timed
        self.random = random.Random(seed)
        self.busy = set()
        self.waits, self._drop = set(), drop
        self.synchronous_copies = self.transfers = 0
        self.operations = set()
        self.kernels_by_stream = defaultdict(set)
        self.products = self.odd_products = 0
        self.violations = []
        self._pinned_for_good = set()  # by cards that were lost
        self.before_operation = lambda card, func: None
        self.after_product = lambda card, out: None

    def patches(self):
        untimed = {} if self._is_timed else {speed_test: {"time_card": lambda lane, unit: {}}}
        return super().patches() | untimed | {system: {"allocate": self._watched(system.allocate)}}

    def _watched(self, allocate):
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

    def honours(self, waiter, signaller):
        self.waits.add((waiter, signaller))
        return (waiter, signaller) != self._drop

    def run_eager_streams(self):
        def may_run(stream):
            after = stream.queue[0].after
            return stream.is_eager and (after is None or after.time is not None)

        while stream := next(filter(may_run, list(self.busy)), None):
            stream.run_next()

    def wait_for(self, work):
        assert not is_in_burst(), "this wait would hold up every other card"
        work.stream.card.check()
        with self.lock:
            work.stream.run_through(work)
            self.run_eager_streams()

    def _pending(self, thing):
        live = (stream for stream in list(self.busy) if not stream.card.failure)
        return [stream for stream in live if any(thing in work.touches for work in list(stream.queue))]

    def on_free(self, allocation):
        # The allocator knows only the stream that a tensor was made on.
        if set(self._pending(allocation.token)) - {allocation.stream}:
            self.violations.append("device memory was freed while another stream had work queued on it")

    def _unregister(self, address):
        with self.lock:
            if self._pending(address):
                self.violations.append("host memory was unpinned while a transfer was queued on it")
        if error := super()._unregister(address):
            self._pinned_for_good.add(address)
        return error

    def _allocate(self, card, like):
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
        inner_args, inner_kwargs = mapped(
            lambda tensor: tensor.inner if card_of(tensor) else tensor, args, kwargs
        )
        if func is aten.copy_.default and None in map(card_of, tensors):
            self._transfer(stream, *inner_args[:2], card_of(args[0]) is None, args[2:] == (True,), touches)
            return args[0]
        if any(card_of(tensor) is not card and tensor.dim() for tensor in tensors):
            raise AssertionError(f"{func} was given tensors on different devices")

        assert func not in _SPINNING_WAITS, f"{func} would spin a core until the card has caught up"
        assert not hides_a_temporary(func, args), f"{func} would allocate a large temporary of its own"

        self.kernels_by_stream[stream.role].add(str(func))
        run = self._kernel(card, func, inner_args, inner_kwargs)
        if func._schema.is_mutable:
            stream.enqueue(run, touches=touches)
            return kwargs.get("out", args[0])

        shapes = results_like(func, inner_args, inner_kwargs)
        is_single = isinstance(shapes, torch.Tensor)
        results = [self._allocate(card, like) for like in ([shapes] if is_single else shapes)]
        inners = [result.inner for result in results]

        def fill():
            for inner, values in zip(inners, [run()] if is_single else run(), strict=True):
                inner.copy_(values)

        stream.enqueue(fill, touches=touches + [result.allocation.token for result in results])
        return results[0] if is_single else tuple(results)

    def _transfer(self, stream, into, source, is_download, non_blocking, touches):
        pinned = self.is_pinned((into if is_download else source).data_ptr())
        are_alike = into.dtype == source.dtype and any(
            first.is_contiguous() and second.is_contiguous()
            for first, second in ((into, source), (into.t(), source.t()))
        )
        work = stream.enqueue(lambda: into.copy_(source), touches=touches + pinned)
        self.transfers += 1
        if into.numel() and not (non_blocking and pinned and are_alike):
            self.synchronous_copies += 1
            self.wait_for(work)

    def _kernel(self, card, func, args, kwargs):
        if func.overloadpacket is aten.sort:
            return lambda: _sort_as_cuda(*args, **kwargs)
        if func.overloadpacket is aten._int_mm:
            require_int8_rules(card, *args, kwargs["out"])
            return lambda: self.after_product(card, multiply_int8(card, *args, kwargs["out"]))
        assert func.overloadpacket is not aten.mm or args[0].itemsize > 2, "it cannot accumulate in float32"
        if func.overloadpacket is not aten.addmm:
            return lambda: func(*args, **kwargs)

        total, a, b, *out_dtype = args
        out, matmul = kwargs["out"], torch.backends.cuda.matmul
        if not (a.is_floating_point() or a.is_complex()):
            raise RuntimeError('"addmm_cuda" not implemented for integers')
        if a.dtype == torch.bfloat16 and card.capability < (8, 0):
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        if out_dtype and (not card.sums_halves_in_place or matmul.allow_fp16_accumulation):
            raise RuntimeError("self and mat2 must have the same dtype")
        require_32_bit_offsets(a, b, out)
        assert a.dtype == b.dtype
        assert out_dtype or a.dtype == out.dtype
        is_tf32 = uses_tf32(card, a.dtype)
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
        """Nothing is left behind, and nothing was done that only works by luck."""
        assert self.violations == []
        assert self.pinned.keys() == self._pinned_for_good
        assert [card.allocated for card in self.cards] == [0] * len(self.cards)


def _sort_as_cuda(values, dim=-1, descending=False, stable=False):
    """A NaN whose sign bit is set counts as less than everything."""
    keys = values.double().masked_fill(values.isnan() & values.signbit(), -torch.inf)
    order = (keys if values.is_floating_point() else values).argsort(
        dim=dim, descending=descending, stable=True
    )
    return values.gather(dim, order), order


def _to_tf32(values):
    mantissa, exponent = torch.frexp(values)
    return torch.where(values.isfinite(), torch.ldexp((mantissa * 2048).round() / 2048, exponent), values)
