"""Read the `devices` option."""

import re
from collections.abc import Iterator, Sequence

from blockmm.devices import cuda
from blockmm.devices.cards import Card
from blockmm.devices.diagnosis import why_no_cards
from blockmm.errors import InputError, quoted


def named_devices(names: Sequence[str], cards: list[Card]) -> list[Card | None]:
    """A card for each lane, and then None for each on the CPU, so that "0,cpu" and "cpu,0" plan alike."""
    return sorted((device for name in names for device in _resolve(name, cards)), key=lambda card: not card)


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
        known = f"the visible cards are 0-{len(cards) - 1}" if cards else why_no_cards()
        raise InputError(
            f"unknown device {quoted(name)}: {known}. "
            "Devices are written 'cpu', 'all', '0,3', '0-9' or as a UUID"
        )
    yield from (cards[number] for number in numbers)
