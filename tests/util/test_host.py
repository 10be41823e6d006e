"""What this process may use: its limits as the system states them, and budgets as users write them."""

from pathlib import Path

import pytest

from blockmm.util import host, system
from blockmm.util.units import format_bytes, parse_budget

MB = 10**6


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_PER_TASK", "CPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)
    monkeypatch.setattr(system, "allowed_cores", lambda: 64)

    def make(files):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content)
        return tmp_path

    return make


def test_cgroup_2_limits_on_a_parent(root):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
        "sys/fs/cgroup/job/memory.max": f"{300 * MB}\n",
        "sys/fs/cgroup/job/memory.stat": f"anon {100 * MB}\nfile {150 * MB}\n",
        "sys/fs/cgroup/job/cpu.max": "250000 100000\n",
    }
    assert (host.usable_memory(root(files)), host.usable_cores(root(files))) == (200 * MB, 3)


def test_a_cgroups_name_may_have_a_space(root):
    files = {"proc/self/cgroup": "0::/my job\n", "sys/fs/cgroup/my job/cpu.max": "300000 100000\n"}
    assert host.usable_cores(root(files)) == 3


def test_cgroup_1_limits_on_a_parent(root):
    files = {
        "proc/self/cgroup": "5:memory:/job/step\n3:cpu,cpuacct:/job/step\n",
        "sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": "9223372036854771712\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{300 * MB}\n",
        "sys/fs/cgroup/memory/job/memory.stat": f"total_cache {MB}\ntotal_rss {50 * MB}\n",
        "sys/fs/cgroup/cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/job/step/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "400000\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
    }
    assert (host.usable_memory(root(files)), host.usable_cores(root(files))) == (250 * MB, 4)


def test_slurm_and_affinity(root, monkeypatch):
    assert host.usable_cores(root({})) == 64
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "600")
    assert host.usable_cores(root({})) == 4
    assert 600 << 20 < host.usable_memory(root({})) < 2400 << 20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert host.usable_memory(root({})) == 0


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("8GB", 8 * 10**9),
        ("512MiB", 1 << 29),
        ("1.5 g", 15 * 10**8),
        ("0.3", 0.3),
        ("4096", 4096),
        (1, 1),
        (1.0, 1.0),
    ],
)
def test_budgets(text, value):
    parsed = parse_budget(text, "host_memory")
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize("least", [999, 1001, 99_999, 123_456_789])
def test_a_stated_least_budget_is_never_below_the_real_one(least):
    assert least <= parse_budget(format_bytes(least, at_least=True), "host_memory") <= least * 1.01
