import pytest

from halimede.config.engine import EngineConfig
from halimede.config.layout import plan_layout
from halimede.protocol.errors import LoadError


def plan(tp=1, pp=1, dp=1, **settings):
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    return plan_layout(EngineConfig(model="any", **sizes, **settings))


@pytest.mark.parametrize(
    ("settings", "nodes"),
    [
        ({"tp": 2, "pp": 2}, ((0, 0, 0, 0),)),
        ({"tp": 2, "pp": 2, "node_rank": 0}, ((0, 0, 1, 1),)),
        ({"pp": 2, "dp": 2, "node_rank": 1}, ((0, 1), (0, 1))),
        ({"pp": 4, "nnodes": 2}, ((0, 0, 1, 1),)),
        ({"tp": 4, "nnodes": 2}, ((0, 0, 1, 1),)),
        ({"tp": 2, "dp": 2, "nnodes": 2}, ((0, 0), (1, 1))),
    ],
)
def test_machines_take_whole_stages_where_they_can(settings, nodes):
    assert plan(**settings).nodes == nodes


def test_devices_are_numbered_on_each_machine():
    assert plan(tp=2, pp=2, node_rank=1).devices == {(0, 2): 0, (0, 3): 1}
    assert plan(tp=2, dp=2, device_ids=[[4, 5], [1, 0]]).devices == {(0, 0): 4, (0, 1): 5, (1, 0): 1, (1, 1): 0}
    assert plan(tp=2, dp=2, nnodes=2, node_rank=1, device_ids=[[6, 7]]).devices == {(1, 0): 6, (1, 1): 7}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp": 2, "pp": 2, "nnodes": 3}, "nnodes: .*choices are 1, 2, 4"),
        ({"pp": 2, "node_rank": 2}, "node_rank: .*choices are 0 to 1"),
        ({"tp": 2, "device_ids": [[0]]}, "device_ids: .*such as 0,1;"),
        ({"tp": 2, "dp": 2, "device_ids": [[0, 1]]}, "device_ids: .*such as 0,1;2,3;"),
        ({"dp": 2, "device_ids": [[0], [0]]}, "device_ids: .*device of its own"),
        ({"device_ids": [[-1]]}, "device_ids: .*numbered from 0"),
        ({"dp": 10**9}, "limit is 4096"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_choices(settings, message):
    with pytest.raises(LoadError, match=message):
        plan(**settings)
