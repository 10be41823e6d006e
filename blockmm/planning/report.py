"""A plan in words."""

from collections import Counter

from blockmm.planning.plan import Plan
from blockmm.units import format_bytes, format_seconds, format_shape


def describe_plan(plan: Plan) -> str:
    problem, tiling, reading = plan.problem, plan.tiling, plan.reading
    rows, columns = plan.shape
    depth = len(problem.region.depth)
    models = Counter(lane.model for lane in plan.machine.lanes)
    schedule = f"{plan.tile_count:,} of {format_shape(plan.tile[::2])}, in steps of {plan.tile[1]:,} along k"
    if len(plan.lanes) > 1:
        schedule += f", in patches of {format_shape(tiling.patch)}"
    if plan.splits_depth:
        schedule += f"; k is split into ranges of {tiling.span:,}"
    if tiling.shape.resident:
        schedule += f"; {tiling.shape.resident.upper()} stays on the devices"
    if problem.triangle:
        schedule += "; one triangle only"
    result = format_bytes(plan.bytes_written) if plan.bytes_written else "size depends on the data"
    if problem.selection.is_dense:
        result = f"{format_shape(plan.shape)}, {format_bytes(plan.bytes_written)}"
        result += f", in chunks of {format_shape(plan.chunks)}" if problem.output.on_disk else ", in memory"
    stages = ", ".join(
        f"{stage} {format_seconds(time)}" for stage, time in plan.estimate.stage_seconds.items()
    )
    budget = plan.machine.host_memory + plan.machine.reserved_bytes
    lines = {
        "product": f"({format_shape((rows, depth))}) @ ({format_shape((depth, columns))})",
        "kernel": problem.kernel.describe(*plan.tile, plan.machine.lanes[0]),
        "result": result,
        "lanes": ", ".join(f"{count} × {model}" for model, count in models.items()),
        "tiles": schedule,
        "blocks": f"A {format_shape(reading.a_block)}, B {format_shape(reading.b_block[::-1])}",
        "memory": f"{format_bytes(plan.host_bytes)} of {format_bytes(budget)} on the host, "
        f"{format_bytes(plan.device_bytes)} a lane",
        "moves": f"reads {format_bytes(plan.bytes_read)}, uploads {format_bytes(plan.bytes_uploaded)}",
        "time": f"about {format_seconds(plan.seconds)}, limited by {plan.limited_by} ({stages})",
    }
    return "\n".join(f"{label:<8} {text}" for label, text in lines.items())
