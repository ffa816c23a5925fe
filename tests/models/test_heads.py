"""EAGLE-3 and DFlash heads: their logits against the `speculators` package, and the tokens of plain decoding."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from loguru import logger

from halimede import LLM, LoadError, SamplingParams
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.engine.speculation.chain import ChainProposer
from halimede.protocol.cache import blocks_needed
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan
from halimede.runner.loading.platform import Platform
from halimede.runner.speculation.draft import CompiledDraft
from tests.checkpoints import load_oracle, make_checkpoint
from tests.engine.fakes import Bench, request, submit
from tests.engine.test_invariance import Limited
from tests.heads import LAYERS, write_head
from tests.llm.test_draft import answers, drafts_always_pay  # noqa: F401
from tests.models.ranks import open_ranks
from tests.runner.driver import block_tables, random_tokens

METHODS, TOKENS = ["eagle3", "dflash"], random_tokens(40)
OPTIONS = [
    ("eagle3", "llama", {"draft_vocab_size": 300}),
    ("eagle3", "qwen3", {"norm_before_residual": True, "norm_before_fc": True, "num_hidden_layers": 2}),
    ("eagle3", "llama", {"fc_norm": True, "norm_output": True, "target_layer_ids": [4, 0, 2, 5]}),
    ("dflash", "qwen3", {"num_hidden_layers": 2}),
    ("dflash", "llama", {"draft_vocab_size": 300, "sample_from_anchor": True}),
    ("dflash", "qwen3", {"layer_types": ["sliding_attention"]}),
]


def written_by_speculators(folder, target, method, kind, options):
    from speculators.models import DFlashDraftModel, Eagle3DraftModel

    options = {"draft_vocab_size": 1003, "target_layer_ids": [1, 2, 4], "norm_before_residual": False} | options
    shape = {name: options.pop(name) for name in ("num_hidden_layers", "layer_types") if name in options}
    shape |= {"use_sliding_window": True, "sliding_window": 64} if "layer_types" in shape else {}
    layers = transformers.AutoConfig.for_model(
        kind, hidden_size=64, vocab_size=1003, **LAYERS | {"num_hidden_layers": 1} | shape
    )
    kept = torch.arange(300) * 3
    maps = torch.zeros(1003, dtype=torch.bool).index_fill_(0, kept, True), kept - torch.arange(300)
    torch.manual_seed(0)
    head = (Eagle3DraftModel if method == "eagle3" else DFlashDraftModel).from_training_args(
        layers, *maps, verifier_name_or_path=str(target), ttt_steps=3, block_size=5, mask_token_id=9,
        draft_attn_impl="eager", **options,
    )  # fmt: skip
    for parameter in filter(lambda each: each.requires_grad, head.parameters()):
        parameter.data = 0.15 * torch.randn_like(parameter) + (parameter.dim() == 1)
    head.save_pretrained(folder)
    return head.eval().requires_grad_(False)


def package_logits(head, model, tokens):
    """For the three tokens after TOKENS, of which `tokens` has the first two."""
    ids, last, found = torch.tensor([tokens + [0] * 5]), [], []
    model.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    states = [*model(ids, output_hidden_states=True).hidden_states[:-1], *last]
    taps, documents = torch.cat([states[tap] for tap in head.target_layer_ids], dim=-1), torch.zeros_like(ids)
    if hasattr(head, "block_size"):
        anchor = torch.arange(ids.shape[1])[None] == len(TOKENS) - 1
        logits = head._backbone_forward(taps, ids, anchor, last[0], documents, max_anchors=1)[1][0]
        return logits[not head.config.sample_from_anchor :][:3]
    head.lm_head.register_forward_hook(lambda _, __, logits: found.append(logits[0, len(TOKENS) - 2]))
    head(taps[:, :-1], ids[:, 1:], documents[:, 1:], ttt_steps=3)
    return torch.stack(found)


@pytest.mark.long
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 3}], ids=str)
@pytest.mark.parametrize(("method", "kind", "options"), OPTIONS, ids=str)
def test_a_head_gives_the_logits_of_the_package_that_wrote_it(tmp_path, method, kind, options, layout):
    pytest.importorskip("speculators")
    target = make_checkpoint(tmp_path / "target")
    head = written_by_speculators(tmp_path / "head", target, method, kind, options)
    greedy, tokens, seen = SamplingMetadata(SamplingParams(temperature=0), 0, 0), list(TOKENS), []
    widened = CompiledDraft._widened
    with (
        open_ranks(target, draft_model=str(tmp_path / "head"), **layout) as ranks,
        mock.patch.object(CompiledDraft, "_widened", lambda self, x, n: seen.append(x.clone()) or widened(self, x, n)),
    ):
        (table,) = block_tables(ranks, [64])
        ranks.submit(StepPlan.of([Chunk(0, tokens[:-1], 0, table)]))
        ranks.collect()
        ranks.propose(StepPlan.of([Chunk(0, tokens[:17], 0, table)]), None)
        for number, start in enumerate((17, 40, 41)):
            plan = replace(StepPlan.of([Chunk(0, tokens[start:], start, table, greedy)]), draft_pass=number)
            tokens += ranks.propose(plan, None).tokens
    with torch.compiler.set_stance("force_eager"):
        expected = package_logits(head, load_oracle(target), tokens[:-1])
    assert (torch.cat(seen[1:]) - expected).abs().max() < 1e-3
    assert tokens[40:] == (expected.argmax(dim=1) * (3 if head.use_draft_vocab else 1)).tolist()


@pytest.mark.long
def test_a_speculators_folder_is_served_as_its_verifier_with_itself_as_the_draft(tmp_path):
    pytest.importorskip("speculators")
    target = make_checkpoint(tmp_path / "target")
    written_by_speculators(tmp_path / "head", target, *OPTIONS[0])
    with LLM(tmp_path / "head") as llm:
        assert llm.engine.config.model == str(target)
        assert llm.engine.config.speculative_config["num_speculative_tokens"] == 3


def workload(rng):
    """The biases make many guesses right."""
    controls = [
        {"temperature": 0, "logit_bias": {5: 9, 6: 9}},
        {"temperature": 4, "logit_bias": {5: 60, 6: 55, 2: 50}, "frequency_penalty": 0.3, "min_tokens": 17},
        {"temperature": 0.9, "logit_bias": {5: 12}, "repetition_penalty": 1.05, "logprobs": 1},
        {"temperature": 1, "logit_bias": {7: 12}, "watermark": True},
    ]
    prompts = [random_tokens(rng.choice([1, 2, 30, 66])) for _ in range(8)]
    return [request(prompt, rng.randint(20, 50), seed=i, **controls[i % 4]) for i, prompt in enumerate(prompts)]


def check_under_load(target, settings, layout, seeds=(0, 1)):
    checkpoint, totals = open_checkpoint(EngineConfig(model=str(target))), []
    with open_ranks(target, swap_space=0.01, **settings, **layout) as ranks:
        for seed in seeds:
            requests = workload(rng := random.Random(seed))
            plain = Bench(Limited(ranks), checkpoint).run(*requests)
            limited = Limited(ranks, num_blocks=blocks_needed(ranks.capabilities.groups, 120) + 2)
            bench, streams = Bench(limited, checkpoint, max_num_batched_tokens=(33, 512)[seed % 2], **settings), []
            for one in requests:
                streams.append(submit(bench, one))
                bench.step(rng.choice([0, 3]))
            bench.run()
            assert [each.tokens for each in streams] == [each.tokens for each in plain]
            if "kernels" not in layout:
                assert [each.result for each in streams] == [each.result for each in plain]
            totals.append(bench.totals)
    assert all(0 < each.accepted_tokens < each.drafted_tokens for each in totals)
    assert any(each.preemptions for each in totals) and any(each.cached_tokens for each in totals)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("llama", {"tp": 2, "pp": 2}), ("qwen3_next", {}), ("mistral", {"quantization": "int8"})],
    ids=str,
)
def test_a_head_changes_no_bit_under_load(family, tmp_path, method, kind, layout):
    head = write_head(tmp_path, target := family(kind)[0], method)
    settings = {"method": method, "model": str(head), "quantization": layout.get("quantization")}
    check_under_load(target, {"speculative_config": settings}, layout)


@pytest.mark.parametrize(
    ("method", "kind", "tp"),
    [*((each, "llama", 1) for each in (*METHODS, "model")), ("eagle3", "gemma3_text", 2), ("dflash", "qwen3_next", 1)],
)
def test_nor_do_drafts_that_the_runner_makes_and_checks_while_the_next_step_is_queued(
    family, tmp_path, method, kind, tp
):
    target, ahead, of = family(kind)[0], [], StepPlan.token_rows
    draft = family("mistral")[0] if method == "model" else write_head(tmp_path, target, method)
    settings = {"speculative_config": {"model": str(draft), "draft_tensor_parallel_size": 1}}
    with (
        mock.patch.object(Platform, "queued", True),
        mock.patch.object(ChainProposer, "timed"),
        mock.patch.object(StepPlan, "token_rows", lambda plan: ahead.append(plan.unconfirmed is not None) or of(plan)),
    ):
        check_under_load(target, settings, {"kernels": "reference", "tp": tp}, range(3))
    assert any(ahead) == (kind != "qwen3_next")


@pytest.mark.parametrize("method", METHODS)
def test_grammars_stops_and_a_head_that_is_always_wrong(tiny_model, tmp_path, method):
    lines, (plain, _) = [], answers(tiny_model)
    sink = logger.add(lines.append, level="WARNING")
    found, _ = answers(tiny_model, draft_model=str(write_head(tmp_path, tiny_model, method)))
    logger.remove(sink)
    assert found == plain and sum("guesses are wrong" in line for line in lines) == 1


@pytest.mark.parametrize(
    ("method", "changes", "cause"),
    [
        ("eagle3", {"target_hidden_size": 4096}, "whose hidden_size is 4096"),
        ("eagle3", {"vocab_size": 128256}, "whose vocab_size is 128256"),
        ("eagle3", {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}}, "number of layers is 29"),
        ("eagle3", {"speculators_config": {"verifier": {"architectures": ["Qwen3ForCausalLM"]}}}, "Qwen3ForCausalLM"),
        ("eagle3", {"fc_norm": True}, "no tensor fc_norm.0"),
        ("dflash", {"num_target_layers": 36}, "number of layers is 36"),
        ("dflash", {"dflash_config": {"target_layer_ids": [0, 1, 2]}}, "mask_token_id"),
        ("dflash", {"architectures": ["Qwen3ForCausalLM"]}, "is a whole model"),
    ],
)
def test_a_head_for_another_model_is_refused(tiny_model, tmp_path, method, changes, cause):
    head = write_head(tmp_path, tiny_model, method, **changes)
    with pytest.raises(LoadError, match=cause):
        LLM(tiny_model, speculative_config={"method": method, "model": str(head)})
