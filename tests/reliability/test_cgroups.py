"""Limits are read from trees laid out as the kernel's are."""

import math

import pytest

from onnxjit.base import cgroups

GIB = 1 << 30
UNLIMITED = 9223372036854771712  # What version 1 shows for no limit.
UNIFIED = [("/", "", "cgroup2", "rw,nsdelegate")]
SERVICE = "/work.slice/serve.service"


def split(root):
    return [
        (root, "cpuset", "cgroup", "rw,cpuset"),
        (root, "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
        (root, "memory", "cgroup", "rw,memory"),
        (root, "unified", "cgroup2", "rw"),
    ]


def memberships(group):
    return ["5:cpuset:/", f"4:cpu,cpuacct:{group}", f"3:memory:{group}", f"0::{group}"]


CASES = {
    "a container": (["0::/"], UNIFIED, {"memory.max": GIB, "cpu.max": "150000 100000"}, (GIB, 2)),
    "a service in a tighter slice": (
        [f"0::{SERVICE}"],
        UNIFIED,
        {
            "work.slice/memory.max": 3 * GIB,
            "work.slice/cpu.max": "max 100000",
            "work.slice/serve.service/memory.max": 4 * GIB,
            "work.slice/serve.service/cpu.max": "300000 100000",
            "work.slice/other.service/memory.max": GIB,
        },
        (3 * GIB, 3),
    ),
    "no limit": (
        [f"0::{SERVICE}"],
        UNIFIED,
        {"work.slice/memory.max": "max", "work.slice/cpu.max": "max 100000"},
        (math.inf, math.inf),
    ),
    "a service under version 1": (
        memberships(SERVICE),
        split("/"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/work.slice/serve.service/memory.limit_in_bytes": 3 * GIB,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100_000,
            "cpu,cpuacct/work.slice/cpu.cfs_quota_us": 50_000,
            "cpu,cpuacct/work.slice/cpu.cfs_period_us": 100_000,
        },
        (3 * GIB, 1),
    ),
    "a container that mounts only its own group": (
        memberships(r"/pods/a\x2db:c/inner"),
        split(r"/pods/a\134x2db:c"),
        {"memory/memory.limit_in_bytes": 2 * GIB, "memory/inner/memory.limit_in_bytes": GIB},
        (GIB, math.inf),
    ),
}


@pytest.mark.parametrize("groups, mounts, files, expected", CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(groups, mounts, files, expected, tmp_path, monkeypatch):
    table = ["21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/root rw"]
    table += [
        f"30 21 0:26 {root} {tmp_path}/tree/{place} rw shared:9 - {kind} cgroup {options}"
        for root, place, kind, options in mounts
    ]
    texts = {"cgroup": "\n".join(groups), "mountinfo": "\n".join(table)}
    for name, text in (texts | {f"tree/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    assert (cgroups.memory_limit(), cgroups.core_limit()) == expected


def test_a_system_without_control_groups_has_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_PROCESS", tmp_path)
    assert cgroups.memory_limit() == cgroups.core_limit() == math.inf
