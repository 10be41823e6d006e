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


def draw(trace: Path, picture: Path, title: str) -> None:
    """One row for the readers, and one for each lane with a stripe for each of its stages."""
    events = json.loads(trace.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        row = "readers" if event["name"] == "read" else tracks[event["tid"]].rpartition(" ")[0]
        spans[row, event["name"]].append((event["ts"] / 1e6, event["dur"] / 1e6))
    rows = sorted({row for row, _ in spans}, key=lambda row: (row != "readers", row))
    figure, axes = plt.subplots(figsize=(10, 1.5 + 0.4 * len(rows)), layout="constrained")
    for (row, stage), intervals in spans.items():
        stripe = (0, 0.85) if stage == "read" else (0.17 * (list(COLOURS).index(stage) - 1), 0.17)
        axes.broken_barh(
            intervals, (rows.index(row) + stripe[0], stripe[1]), color=COLOURS[stage], linewidth=0
        )
    axes.set_yticks([index + 0.42 for index in range(len(rows))], rows)
    axes.set(xlabel="seconds", title=title, xlim=(0, None), ylim=(len(rows), -0.15))
    handles = [Patch(color=colour, label=stage) for stage, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    draw(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
