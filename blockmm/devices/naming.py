"""Resolve the names in the `devices` option to GPUs and the CPU."""

import re
from collections.abc import Sequence

from blockmm.devices import cuda
from blockmm.devices.cards import Card
from blockmm.devices.diagnosis import why_no_cards
from blockmm.errors import InputError, quoted

_MIN_UUID_PREFIX_LENGTH = 8


def named_devices(names: Sequence[str], cards: list[Card]) -> list[Card | None]:
    """Return the devices that `names` stand for: each one of the visible GPUs, or None for the CPU.

    The GPUs come first, so that "0,cpu" and "cpu,0" get the same plan. A device that is named twice is listed
    twice, and so gets two pipelines of work.
    """
    gpus = [cards[index] for name in names if name != "cpu" for index in _gpu_indices(name, cards)]
    cpus = [None for name in names if name == "cpu"]
    return [*gpus, *cpus]


def _gpu_indices(name: str, cards: list[Card]) -> Sequence[int]:
    """Return the indices of the GPUs that `name` stands for, or raise `InputError` if any is not visible."""
    indices: Sequence[int] = ()
    if name == "all":
        indices = range(len(cards))
    elif span := re.fullmatch(r"([0-9]{1,4})-([0-9]{1,4})", name):
        indices = range(int(span[1]), int(span[2]) + 1)
    elif (index := cuda.card_index(name)) is not None:
        indices = [index]
    elif len(uuid_prefix := name.removeprefix("GPU-").removeprefix("MIG-")) >= _MIN_UUID_PREFIX_LENGTH:
        indices = [index for index, card in enumerate(cards) if card.uuid.startswith(uuid_prefix)]
    if not indices or indices[-1] >= len(cards):
        visible = (
            "the only visible GPU is 0" if len(cards) == 1 else f"the visible GPUs are 0-{len(cards) - 1}"
        )
        known = visible if cards else why_no_cards()
        raise InputError(
            f"unknown device {quoted(name)}: {known}. "
            "Devices are written 'cpu', 'all', '0,3', '0-9' or as a UUID"
        )
    return indices
