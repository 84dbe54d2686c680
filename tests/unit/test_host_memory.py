"""Limits of both versions of cgroups, in folders laid out as the kernel's are."""

import pytest

from jupyter_gpumem.machine.host_memory import cgroup_rooms

V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 700,
    "memory.stat": "total_inactive_file 20\ntotal_active_file 30\nactive_file 9",
}
V2 = {
    "memory.max": 1000,
    "memory.high": "max",
    "memory.current": 700,
    "memory.stat": "inactive_file 20\nactive_file 30",
}


@pytest.mark.parametrize(
    ("membership", "folders", "rooms"),
    [
        ("0::/job/step", {"job/step": V2}, [350]),
        ("0::/job/step", {"job/step": {"memory.max": "max"}, "job": V2}, [350]),
        ("0::/job", {"job": V2 | {"memory.high": 600}}, [350, 0]),
        ("0::/", {".": V2}, [350]),
        ("5:cpu:/other\n4:blkio,memory:/slurm/job\n0::/", {"memory/slurm/job": V1}, [350]),
        ("4:memory:/docker/3f9a", {"memory": V1}, [350]),
        ("0::/job", {}, []),
    ],
    ids=["v2", "parent", "high", "container", "v1", "v1-container", "none"],
)
def test_cgroups(tmp_path, membership, folders, rooms):
    (tmp_path / "cgroup").write_text(membership)
    for folder, files in folders.items():
        (tmp_path / "mount" / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / "mount" / folder / name).write_text(f"{text}\n")
    assert [room.bytes for room in cgroup_rooms(tmp_path / "cgroup", tmp_path / "mount")] == rooms
