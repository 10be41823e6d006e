"""Count the bytes that an operation moves through a GPU's memory, which give its time in the paced mode."""

import torch

aten = torch.ops.aten
GATHERS = (aten.index, aten.index_select, aten.gather)
_SECTOR_BYTES = 32  # the least that a GPU reads or writes at once


def bytes_moved_in_place(func, args, tensors):
    """Return the traffic of an operation that writes into one of its `tensors`."""
    moved = sum(tensor.nbytes for tensor in tensors)
    # An operation such as `add_` reads its first argument as well as writing it.
    if func._schema.name.endswith("_") and func not in (aten.copy_.default, aten.zero_.default):
        moved += args[0].nbytes
    return moved + _transposing_bytes(tensors) + _rereading_bytes(tensors)


def bytes_moved(func, given, results):
    """Return the traffic of an operation that reads the `given` tensors and returns new ones."""
    written = sum(tensor.nbytes for tensor in results)
    if func.overloadpacket not in GATHERS:
        return written + sum(tensor.nbytes for tensor in given)
    # A gather reads its indices and only what it takes, but a whole sector for an entry that lies alone.
    index_bytes = sum(tensor.nbytes for tensor in given[1:])
    takes_runs = results[0].dim() > 1 and given[0].stride(-1) == 1
    taken_bytes = written if takes_runs else _SECTOR_BYTES * results[0].numel()
    return written + index_bytes + taken_bytes


def _transposing_bytes(tensors):
    """Return the extra traffic of matrices that differ in order, where each entry of one costs a sector."""
    matrices = [tensor for tensor in tensors if tensor.dim() == 2 and min(tensor.shape) > 1]
    orders = {matrix.stride(1) == 1 for matrix in matrices}
    return _SECTOR_BYTES * matrices[0].numel() if len(orders) > 1 else 0


def _rereading_bytes(tensors):
    """Return the extra traffic of a matrix that is broadcast along a third axis, and so read repeatedly."""
    deepest = max(tensors, key=torch.Tensor.dim)
    if deepest.dim() != 3:
        return 0
    return sum(tensor.nbytes * (len(deepest) - 1) for tensor in tensors if tensor.dim() == 2)
