"""Medians and ratios of a comparison, as a table and as a chart."""

import statistics
from pathlib import Path

from benchmarks.comparisons.cases import Case


def summarise(case: Case, rounds: dict[str, list[dict]]) -> dict:
    """A contender's figures are those of its median round, but for the time, which is the true median."""
    contenders, refusals = {}, {}
    for name, trials in rounds.items():
        if "refusal" in trials[0]:
            refusals[name] = trials[0]["refusal"]
            continue
        seconds = [trial["seconds"] for trial in trials]
        middle = trials[seconds.index(statistics.median_low(seconds))]
        contenders[name] = middle | {"seconds": statistics.median(seconds), "rounds": seconds}
    targets = []
    for target in case.targets:
        baselines, least, contender = target.baselines, target.least, target.contender
        if {*baselines, contender} <= contenders.keys():
            slowest = max(baselines, key=lambda name: contenders[name]["seconds"])
            speed = contenders[slowest]["seconds"] / contenders[contender]["seconds"]
            targets.append({"baseline": slowest, "least": least, "contender": contender, "speed": speed})
    return {
        "sides": case.sides,
        "host_memory": case.host_memory,
        "contenders": contenders,
        "refusals": refusals,
        "targets": targets,
    }


def _title(name: str, summary: dict) -> str:
    budget = f", {summary['host_memory']}" if summary["host_memory"] else ""
    return f"{name}: {' × '.join(f'{side:,}' for side in summary['sides'])}{budget}"


def table(name: str, summary: dict) -> str:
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
    import matplotlib.pyplot as plt

    shown = {name: summary for name, summary in summaries.items() if len(summary["contenders"]) > 1}
    across = min(2, len(shown))
    down = -(-len(shown) // across)
    figure, grid = plt.subplots(
        down, across, figsize=(5.5 * across, 2.4 * down), layout="constrained", squeeze=False
    )
    for axes in grid.flat[len(shown) :]:
        axes.remove()
    for axes, (name, summary) in zip(grid.flat, shown.items(), strict=False):
        found = summary["contenders"]
        colours = ["#0072b2" if "bytes_read" in figures else "#aaaaaa" for figures in found.values()]
        bars = axes.barh(list(found), [figures["seconds"] for figures in found.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set_title(_title(name, summary), fontsize=10)
        axes.margins(x=0.12)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Median seconds; shorter is faster. blockmm is blue.", fontsize=10)
    figure.savefig(picture, dpi=90)
