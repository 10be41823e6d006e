"""List the GPUs, memory and cores that this process may use, for `blockmm devices`."""

from typing import Any

from blockmm.devices.cards import Card, find_cards
from blockmm.devices.cuda import NO_KERNELS
from blockmm.devices.diagnosis import why_no_cards
from blockmm.util import host
from blockmm.util.units import format_bytes, format_count


def _state(card: Card) -> str:
    """Say in one word whether a run could use this GPU.

    It is "unsupported" if torch has no code for it, "held" if another process has it exclusively, and "full"
    if it has too little free memory. A "busy" one works, but somebody else seems to be using it.
    """
    if not card.has_kernels:
        return "unsupported"
    if not card.is_usable:
        return "held" if card.is_held else "full"
    return "idle" if card.is_idle else "busy"


def take_inventory() -> dict[str, Any]:
    """Return the facts in the form that --json prints."""
    gpus = [
        {
            "name": card.name,
            "nvidia_smi": card.smi_index,
            "model": card.model,
            "uuid": card.uuid,
            "free_bytes": card.free_memory,
            "total_bytes": card.total_memory,
            "load": card.load,
            # float64 is emulated by int8 products, so it needs the units for those.
            "precisions": ["full", *card.reduced_units, *(["fp64-emulated"] if "int8" in card.rates else [])],
            "state": _state(card),
        }
        for card in find_cards()
    ]
    return {"gpus": gpus, "host_bytes": host.usable_memory(), "cores": host.usable_cores()}


def describe_inventory(inventory: dict[str, Any]) -> str:
    """Format what `take_inventory` found for a person to read."""
    gpus = inventory["gpus"]
    lines = _gpu_table(gpus) if gpus else [f"No GPU: {why_no_cards()}."]
    lines += [f"{gpu['name']} cannot be used: {NO_KERNELS}." for gpu in gpus if gpu["state"] == "unsupported"]
    memory = format_bytes(inventory["host_bytes"])
    lines.append(f"This process may use {memory} of RAM and {format_count(inventory['cores'], 'core')}.")
    return "\n".join(lines)


def _gpu_table(gpus: list[dict[str, Any]]) -> list[str]:
    """Return the lines of a table with a row for each GPU. What NVML did not report is shown as "?"."""
    rows = [["torch", "nvidia-smi", "model", "free", "total", "load", "state", "precisions"]]
    for gpu in gpus:
        rows.append(
            [
                gpu["name"],
                "?" if gpu["nvidia_smi"] is None else str(gpu["nvidia_smi"]),
                gpu["model"],
                format_bytes(gpu["free_bytes"]),
                format_bytes(gpu["total_bytes"]),
                "?" if gpu["load"] is None else f"{gpu['load']}%",
                gpu["state"],
                " ".join(gpu["precisions"]),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
