import pytest

from halimede.config.host import available_memory, cpu_count

MIB = 1 << 20
V2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": MIB,
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": 100 * MIB,
    "sys/fs/cgroup/pod/memory.current": 70 * MIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {10 * MIB}",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000",
}
V1 = {  # as in a container, which sees its own group at the mount's root
    "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_container_limits_apply(tmp_path, files):
    assert available_memory(tmp_path) > 40 * MIB
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (available_memory(tmp_path), cpu_count(tmp_path)) == (40 * MIB, 1)
