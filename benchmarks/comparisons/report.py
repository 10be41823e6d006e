"""Turn the trials of a comparison into medians and ratios, and show them as a table or a chart."""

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
    """Draw each case that has several contenders as two bar charts: their times and their peak memory."""
    import matplotlib.pyplot as plt

    shown = {name: summary for name, summary in summaries.items() if len(summary["contenders"]) > 1}
    figure = plt.figure(figsize=(9, 2 * len(shown) + 0.5), layout="constrained")
    rows = figure.subfigures(len(shown), squeeze=False).flat
    for row, (name, summary) in zip(rows, shown.items(), strict=True):
        row.suptitle(_title(name, summary), x=0.01, ha="left", fontsize=11, fontweight="bold")
        _draw_case(summary["contenders"], *row.subplots(1, 2, sharey=True))
    for axes, heading in zip(figure.axes, ["Time", "Peak memory"], strict=False):
        axes.set_title(heading, loc="left", fontsize=10)
    figure.supxlabel(
        "Shorter is better. The pale part of the memory is mapped files, which the system can take back.\n"
        "Each title gives the product's three sides and blockmm's memory budget.",
        fontsize=10,
    )
    figure.savefig(picture, dpi=110)


def _draw_case(contenders: dict[str, dict], time_axes, memory_axes) -> None:
    """Draw a bar for each contender's time, and one for its memory if that was measured."""
    for name, figures in contenders.items():
        # Only blockmm reports the bytes that it read.
        colour = "#0072b2" if "bytes_read" in figures else "#999999"
        bar = time_axes.barh(name, figures["seconds"], color=colour)
        time_axes.bar_label(bar, fmt="%.3g s", padding=3)
        if "peak_bytes" in figures:
            bar = memory_axes.barh(name, figures["peak_bytes"] / 1e9, color=colour, alpha=0.35)
            memory_axes.bar_label(bar, fmt="%.1f GB", padding=3)
            memory_axes.barh(name, figures.get("anonymous_bytes", 0) / 1e9, color=colour)
    time_axes.invert_yaxis()
    for axes in (time_axes, memory_axes):
        axes.margins(x=0.18, y=0.02)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
