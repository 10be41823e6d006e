"""Decide how a product is cut up, ordered and read, so that it is quick and fits its memory budgets.

Numbers go in and a frozen plan comes out. Nothing here uses torch or zarr, or does any I/O.

    problem, layout, coverage, machine, gpus    What is to be done, and on what hardware.
    tile_sides, strips, candidates, schedules   The ways to cut C into tiles and to order them.
    blocks, reading                             The ways to read and cache the operands.
    memory                                      The size of every buffer.
    cost                                        How long traffic takes on a machine.
    lane_time, estimate, bound                  How the stages' times add up to a run's, and bounds on that.
    fitting, search, plan                       The search for the best plan. Start reading at `search`.
    pass_plan, pass_memory, svd, cluster        Plans for repeated thin products, an SVD and a cluster.
"""
