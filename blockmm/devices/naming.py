"""Read the `devices` option."""

import re
from collections.abc import Iterator, Sequence

from blockmm.devices import cuda
from blockmm.devices.cards import Card, find_cards
from blockmm.errors import InputError, quoted

Devices = str | Sequence[object]


def named_devices(devices: Devices) -> list[Card | None]:
    """A card for each lane, or None for one on the CPU. Cards are looked up only if one is named."""
    if isinstance(devices, int):
        raise InputError(
            f"devices={devices} could be a count or a card: "
            f"write '{devices}' for that card, or '0-3' for four"
        )
    parts = devices if isinstance(devices, list | tuple | range) else [devices]
    names = [name.strip() for part in parts for name in str(part).split(",")]
    if not names:
        raise InputError("devices is empty: name some, or leave it out")
    cards = find_cards() if set(names) != {"cpu"} else []
    return [device for name in names for device in _resolve(name, cards)]


def _resolve(name: str, cards: list[Card]) -> Iterator[Card | None]:
    if name == "cpu":
        yield None
        return
    numbers: Sequence[int] = ()
    if name == "all":
        numbers = range(len(cards))
    elif span := re.fullmatch(r"([0-9]{1,4})-([0-9]{1,4})", name):
        numbers = range(int(span[1]), int(span[2]) + 1)
    elif (number := cuda.card_index(name)) is not None:
        numbers = [number]
    elif len(uuid := name.removeprefix("GPU-").removeprefix("MIG-")) >= 8:
        numbers = [index for index, card in enumerate(cards) if card.uuid.startswith(uuid)]
    if not numbers or numbers[-1] >= len(cards):
        known = f"the visible cards are 0-{len(cards) - 1}" if cards else cuda.why_no_cards()
        raise InputError(
            f"unknown device {quoted(name)}: {known}. "
            "Devices are written 'cpu', 'all', '0,3', '0-9' or as a UUID"
        )
    yield from (cards[number] for number in numbers)
