"""`AsyncLLM`, and what a pause does to the requests that are open."""

import asyncio

import pytest

from halimede import (
    AsyncEngineArgs,
    AsyncLLM,
    InvalidRequest,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    TokensPrompt,
)
from tests.checkpoints import trained

PROMPT = TokensPrompt(prompt_token_ids=list(range(3, 60)))
LONG = SamplingParams(temperature=0, max_tokens=900, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def shared(tiny_model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_model))
    yield engine
    engine.shutdown()


async def last(outputs):
    return [output async for output in outputs][-1]


async def begun(engine, name="a", params=LONG):
    outputs = engine.generate(PROMPT, params, name)
    await anext(outputs)
    return asyncio.ensure_future(last(outputs))


def test_the_kinds_of_output_agree(shared):
    async def run(kind):
        params = SamplingParams(n=2, seed=1, max_tokens=30, logprobs=1, output_kind=kind)
        return [output async for output in shared.generate("hello", params, "a")]

    whole, parts, (final,) = (asyncio.run(run(kind)) for kind in RequestOutputKind)
    assert [(each.text, each.token_ids, each.logprobs) for each in whole[-1].outputs] == [
        (each.text, each.token_ids, each.logprobs) for each in final.outputs
    ]
    pieces = [sample.text for output in parts for sample in output.outputs if sample.index == 1]
    assert "".join(pieces) == final.outputs[1].text


def test_an_abort_gives_what_there_is(shared):
    async def run():
        whole = (await last(shared.generate(PROMPT, LONG, "whole"))).outputs[0].token_ids
        first, second = await begun(shared), await begun(shared, "b")
        with pytest.raises(InvalidRequest, match="in use"):
            await begun(shared)
        await shared.abort(["a", "unknown"])
        await first
        await shared.pause_generation()
        assert await shared.is_paused()
        with pytest.raises(RequestError, match="paused"):
            await begun(shared, "c")
        await shared.resume_generation()
        for (cut,) in ((await first).outputs, (await second).outputs):
            assert (cut.finish_reason, cut.token_ids) == ("abort", whole[: len(cut.token_ids)])
            assert 0 < len(cut.token_ids) == cut.weight_versions[0].end < len(whole)

    asyncio.run(run())


def test_waiting_and_keeping_lose_nothing(shared):
    async def run():
        running = await begun(shared)
        await shared.pause_generation(mode="wait")
        assert shared.engine.stats().running == 0
        whole = (await running).outputs[0]
        await shared.resume_generation()
        running = await begun(shared)
        await shared.pause_generation(mode="keep")
        queued, steps = asyncio.ensure_future(last(shared.generate(PROMPT, LONG, "b"))), shared.engine.stats().steps
        await asyncio.sleep(0.2)
        assert (shared.engine.stats().steps, shared.engine.stats().blocks_cached) == (steps, 0)
        await shared.sleep(1, "keep")
        await shared.wake_up()
        assert not running.done()
        await shared.resume_generation()
        for (sample,) in ((await running).outputs, (await queued).outputs):
            assert (sample.token_ids, sample.logprobs, sample.finish_reason) == (
                whole.token_ids,
                whole.logprobs,
                "length",
            )

    asyncio.run(run())


def test_a_request_that_is_kept_goes_on_under_the_new_weights(shared, tiny_model, tmp_path):
    async def run():
        plain = SamplingParams(temperature=0, max_tokens=900, ignore_eos=True)
        running = await begun(shared, params=plain)
        await shared.update_weights(trained(tiny_model, tmp_path / "new"), "new")
        assert [span.version for span in (await running).outputs[0].weight_versions] == ["default"]

        running = await begun(shared, params=plain)
        await shared.pause_generation(mode="keep", clear_cache=False)
        await shared.update_weights(tiny_model, "old")
        await shared.resume_generation()
        (sample,) = (await running).outputs
        first, second = sample.weight_versions
        assert (first.version, first.start, second.version, second.start, second.end) == (
            "new",
            0,
            "old",
            first.end,
            900,
        )
        await shared.reset_prefix_cache()
        rest = plain.clone()
        rest.max_tokens = 900 - first.end
        again = await last(shared.generate(PROMPT["prompt_token_ids"] + sample.token_ids[: first.end], rest, "c"))
        assert (again.num_cached_tokens, again.outputs[0].token_ids) == (0, sample.token_ids[first.end :])
        assert plain.max_tokens == 900

    asyncio.run(run())


def test_wrong_arguments_are_named(shared):
    for call, field in (
        (shared.sleep(3), "level"),
        (shared.wake_up(["cache"]), "tags"),
        (shared.sleep(1, "x"), "mode"),
    ):
        with pytest.raises(InvalidRequest, match=field):
            asyncio.run(call)
    assert not asyncio.run(shared.is_sleeping())
