import pytest

from tests.benchmarks.scripts import run_benchmark


@pytest.mark.long
def test_the_benchmark_compares_both_layouts_at_both_loads(smollm2_folder):
    rows = run_benchmark("split", smollm2_folder, verdicts=2)
    assert [row for row in rows if not row.startswith("a prompt each")] == ["split", "replicas", "ratio"] * 2
