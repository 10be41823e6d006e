"""What `blockmm devices` shows."""

from typing import Any

from blockmm.devices.cards import Card, find_cards
from blockmm.devices.cuda import NO_KERNELS
from blockmm.devices.diagnosis import why_no_cards
from blockmm.util import host
from blockmm.util.units import format_bytes


def _state(card: Card) -> str:
    if not card.has_kernels:
        return "unsupported"
    if not card.is_usable:
        return "held" if card.is_held else "full"
    return "idle" if card.is_idle else "busy"


def take_inventory() -> dict[str, Any]:
    gpus = [
        {
            "name": card.name,
            "nvidia_smi": card.smi_index,
            "model": card.model,
            "uuid": card.uuid,
            "free_bytes": card.free_memory,
            "total_bytes": card.total_memory,
            "load": card.load,
            "precisions": ["full", *card.reduced_units, *(["fp64-emulated"] if "int8" in card.rates else [])],
            "state": _state(card),
        }
        for card in find_cards()
    ]
    return {"gpus": gpus, "host_bytes": host.usable_memory(), "cores": host.usable_cores()}


def describe_inventory(inventory: dict[str, Any]) -> str:
    table = [["torch", "nvidia-smi", "model", "free", "total", "load", "state", "precisions"]]
    for gpu in inventory["gpus"]:
        memory = format_bytes(gpu["free_bytes"]), format_bytes(gpu["total_bytes"])
        number, load = (
            "?" if gpu[key] is None else f"{gpu[key]}{unit}"
            for key, unit in (("nvidia_smi", ""), ("load", "%"))
        )
        table.append(
            [gpu["name"], number, gpu["model"], *memory, load, gpu["state"], " ".join(gpu["precisions"])]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    lines += [
        f"{gpu['name']} cannot be used: {NO_KERNELS}."
        for gpu in inventory["gpus"]
        if gpu["state"] == "unsupported"
    ]
    if not inventory["gpus"]:
        lines = [f"No GPU: {why_no_cards()}."]
    memory_left = format_bytes(inventory["host_bytes"])
    return "\n".join([*lines, f"This process may use {memory_left} of RAM and {inventory['cores']} cores."])
