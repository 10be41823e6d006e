"""Draw a trace as a picture: python -m benchmarks.timeline trace.json picture.png "Title"."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

COLOURS = {
    "read": "#0072b2",
    "stage": "#999999",
    "upload": "#e69f00",
    "multiply": "#009e73",
    "download": "#cc79a7",
    "write": "#d55e00",
}


def read_spans(trace: Path) -> dict[tuple[str, str], list[tuple[float, float]]]:
    """Return the start and the length, in seconds, of all the work of each row of the picture and stage."""
    events = json.loads(trace.read_text())["traceEvents"]
    # In Chrome's trace format, an event of the phase "M" names a track, and one of "X" is a span on it.
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            stage = event["name"]
            row = "readers" if stage == "read" else tracks[event["tid"]].rpartition(" ")[0]
            spans[row, stage].append((event["ts"] / 1e6, event["dur"] / 1e6))
    return spans


def draw(trace: Path, picture: Path, title: str) -> None:
    """Draw one row for the readers, and one for each lane with a stripe for each of its stages."""
    spans = read_spans(trace)
    rows = sorted({row for row, _ in spans}, key=lambda row: (row != "readers", row))
    figure, axes = plt.subplots(figsize=(10, 1.5 + 0.4 * len(rows)), layout="constrained")
    for (row, stage), intervals in spans.items():
        top, height = (0, 0.85) if stage == "read" else (0.17 * (list(COLOURS).index(stage) - 1), 0.17)
        axes.broken_barh(intervals, (rows.index(row) + top, height), color=COLOURS[stage], linewidth=0)
    axes.set_yticks([index + 0.42 for index in range(len(rows))], rows)
    axes.set(xlabel="seconds", title=title, xlim=(0, None), ylim=(len(rows), -0.15))
    handles = [Patch(color=colour, label=stage) for stage, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
