"""Made-up topologies."""

import pytest

from halimede.config.numa import numa_nodes, place_ranks, suggest_layout

FOUR = [frozenset(range(first, first + 16)) for first in range(0, 64, 16)]


def test_nodes_come_in_order_with_only_the_cores_that_are_allowed(tmp_path):
    for node, text in {0: "0-3,8-11\n", 2: "4,6-7\n", 3: "\n", 10: "12-15\n", 11: "16-19\n"}.items():
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(text)
    assert numa_nodes(tmp_path, frozenset(range(1, 14))) == [{1, 2, 3, 8, 9, 10, 11}, {4, 6, 7}, {12, 13}]
    assert numa_nodes(tmp_path / "a system with no such files") == []


@pytest.mark.parametrize(
    ("nodes", "ranks", "cores", "threads", "places"),
    [
        (FOUR, 4, 64, None, [(node, 16) for node in FOUR]),
        (FOUR, 8, 64, None, [(node, 8) for node in FOUR for _ in range(2)]),
        (FOUR, 2, 64, None, [(FOUR[0] | FOUR[1], 32), (FOUR[2] | FOUR[3], 32)]),
        (FOUR, 4, 8, None, [(node, 2) for node in FOUR]),  # a container's quota
        (FOUR, 4, 64, 12, [(node, 12) for node in FOUR]),
        (FOUR, 4, 64, 20, [(None, 20)] * 4),
        (FOUR, 3, 64, None, [(None, 21)] * 3),
        (FOUR, 1, 64, None, [(None, 64)]),
        ([FOUR[0], frozenset([16])], 2, 17, None, [(None, 8)] * 2),
        ([], 2, 1, None, [(None, 1)] * 2),
    ],
)
def test_ranks_keep_to_nodes_where_that_loses_no_cores(nodes, ranks, cores, threads, places):
    assert place_ranks(nodes, ranks, cores, threads) == places


def test_the_matching_layout_is_suggested():
    assert "`-tp 4`" in suggest_layout(4, 1, 32) and "`-dp 6`" in suggest_layout(6, 2, 32)
    assert suggest_layout(4, 8, 32) is suggest_layout(1, 1, 32) is None
