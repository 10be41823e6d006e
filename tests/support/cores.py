"""A pytest plug-in that gives each worker cores of its own, before any library counts them.

Threads that hand Python's lock from core to core make the tests a fifth slower.
"""

import os

_RACES = ("test_cluster.py", "test_resume.py")  # their threads and processes must really run at once

if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    _EVERY = sorted(os.sched_getaffinity(0))
    _WORKERS = min(int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), len(_EVERY))
    _OWN = _EVERY[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % _WORKERS :: _WORKERS]
    os.sched_setaffinity(0, _OWN)

    def pytest_runtest_setup(item):
        os.sched_setaffinity(0, _EVERY if item.path.name in _RACES else _OWN)
