"""Turn the trials of a comparison into medians and ratios, and show them as a table or a chart."""

import math
import statistics
from pathlib import Path

from benchmarks.comparisons.cases import Case, Target


def summarise(case: Case, trials_by_contender: dict[str, list[dict]]) -> dict:
    """Reduce a case's trials to one set of figures for each contender, and the speed for each target."""
    contenders = {}
    refusals = {}
    for name, trials in trials_by_contender.items():
        if "refusal" in trials[0]:
            refusals[name] = trials[0]["refusal"]
        else:
            contenders[name] = _median_figures(trials)
    targets = [
        _measure_target(target, contenders)
        for target in case.targets
        if {*target.baselines, target.contender} <= contenders.keys()
    ]
    return {
        "sides": case.sides,
        "host_memory": case.host_memory,
        "contenders": contenders,
        "refusals": refusals,
        "targets": targets,
    }


def _median_figures(trials: list[dict]) -> dict:
    """Return the figures of the trial with the middle time, with the true median as their time."""
    seconds = [trial["seconds"] for trial in trials]
    middle = trials[seconds.index(statistics.median_low(seconds))]
    return middle | {"seconds": statistics.median(seconds), "rounds": seconds}


def _measure_target(target: Target, contenders: dict[str, dict]) -> dict:
    slowest = max(target.baselines, key=lambda name: contenders[name]["seconds"])
    speed = contenders[slowest]["seconds"] / contenders[target.contender]["seconds"]
    return {"baseline": slowest, "least": target.least, "contender": target.contender, "speed": speed}


def _title(name: str, summary: dict) -> str:
    budget = f", {summary['host_memory']}" if summary["host_memory"] else ""
    return f"{name}: {' × '.join(f'{side:,}' for side in summary['sides'])}{budget}"


def table(name: str, summary: dict) -> str:
    """Return one case's summary as text: a line for each contender, and one for each target."""
    lines = [
        _title(name, summary),
        f"  {'':<26}{'median s':>9}{'range':>16}{'peak MB':>9}{'unmapped':>9}{'error':>9}{'predicted s':>13}",
    ]
    for contender, found in summary["contenders"].items():
        spread = f"{min(found['rounds']):.3g}–{max(found['rounds']):.3g}"
        peak, unmapped = (
            f"{found[key] / 1e6:,.0f}" if key in found else "" for key in ("peak_bytes", "anonymous_bytes")
        )
        error = f"{found['error']:.0e}" if "error" in found else ""
        predicted = f"{found['predicted_seconds']:.3g}" if "predicted_seconds" in found else ""
        median = f"{found['seconds']:.4g}"
        lines.append(
            f"  {contender:<26}{median:>9}{spread:>16}{peak:>9}{unmapped:>9}{error:>9}{predicted:>13}"
        )
    lines += [f"  {contender} refuses: {reason}" for contender, reason in summary["refusals"].items()]
    for target in summary["targets"]:
        verdict = "met" if target["speed"] >= target["least"] else "MISSED"
        lines.append(
            f"  {target['contender']} has {target['speed']:.2f}× the speed of {target['baseline']}: "
            f"target {target['least']:.2f}, {verdict}"
        )
    return "\n".join(map(str.rstrip, lines))


def chart(summaries: dict[str, dict], picture: Path) -> None:
    """Draw a bar chart for each case that has several contenders."""
    import matplotlib.pyplot as plt

    shown = {name: summary for name, summary in summaries.items() if len(summary["contenders"]) > 1}
    across = min(2, len(shown))
    down = math.ceil(len(shown) / across)
    figure, grid = plt.subplots(
        down, across, figsize=(5.5 * across, 2.4 * down), layout="constrained", squeeze=False
    )
    for axes in grid.flat[len(shown) :]:
        axes.remove()
    for axes, (name, summary) in zip(grid.flat, shown.items(), strict=False):
        found = summary["contenders"]
        # Only blockmm reports the bytes that it read.
        colours = ["#0072b2" if "bytes_read" in figures else "#aaaaaa" for figures in found.values()]
        bars = axes.barh(list(found), [figures["seconds"] for figures in found.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(_title(name, summary), fontsize=10)
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Median seconds; shorter is faster. blockmm is blue.", fontsize=10)
    figure.savefig(picture, dpi=90)
