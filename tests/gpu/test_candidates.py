"""Every candidate that a card could be given, through the tuner's own trials."""

import pytest

from tests.gpu.cases import CASES
from tests.gpu.toy import rows_alike

pytestmark = pytest.mark.gpu


def outcomes(device, name, dtype, invariant, sizes):
    """By size and candidate. The interpreter is slow, so there each candidate is tried at one size, and on few rows."""
    import torch

    from halimede.kernels.gpu.card import find_card
    from halimede.runner.tuning.attempts import Attempt
    from halimede.runner.tuning.trials import make_trial
    from halimede.runner.tuning.worker import Bench
    from tests.gpu.cases import make_case

    place = torch.device(device.type)
    card, case = find_card(place), make_case(name, dtype, invariant)
    bench, selector = Bench(place, card), make_trial(case, place, card).kernels.selector
    found, tried = {}, set()
    for size in case.sizes[sizes]:
        for candidate in selector.candidates(case, size):
            if device.real or (candidate.name, size.prompt) not in tried:
                tried.add((candidate.name, size.prompt))
                rows = size.rows if device.real else min(size.rows, 40 if size.prompt or "inputs" in str(case) else 4)
                with rows_alike():
                    result = bench.attempt(Attempt(case, size, rows, candidate.name))
                assert result.outcome, result.note
                found[str(size), candidate.name] = result.outcome
    return found


@pytest.mark.parametrize("sizes", [slice(1), pytest.param(slice(1, None), marks=pytest.mark.long)], ids=["few", "many"])
@pytest.mark.parametrize("name", CASES)
def test_every_candidate_matches_the_oracle(device, name, sizes):
    found = device.run(outcomes, device, name, "bfloat16" if device.bfloat16 else "float16", False, sizes)
    assert found and {key: outcome.fault for key, outcome in found.items() if outcome.fault} == {}


@pytest.mark.long
@pytest.mark.parametrize("name", ["floats", "AWQ", "fp8 by block", "attention"])
def test_tiles_that_share_an_order_of_sums_share_their_bits(device, name):
    """So under batch_invariant the tuner has more to choose from than the one candidate that all sizes have."""
    found = device.run(outcomes, device, name, "bfloat16" if device.bfloat16 else "float32", True, slice(None))
    assert {key: outcome.fault for key, outcome in found.items() if outcome.fault} == {}
    alike = {}
    for (_, candidate), outcome in found.items():
        alike.setdefault(outcome.bits, set()).add(candidate.split("x")[0].split()[-1])
    assert max(map(len, alike.values())) >= 2, "heights of tiles with the same bits"
