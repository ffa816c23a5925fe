"""MTP heads, stored as their checkpoints store them, against transformers' own layers."""

import pytest
import torch
from loguru import logger
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from halimede import LLM, SamplingParams
from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.protocol.step import Chunk, SamplingMetadata, StepPlan
from tests.checkpoints import edit_json, load_oracle, make_checkpoint
from tests.engine.fakes import Bench, request
from tests.engine.test_invariance import Limited
from tests.models.families import CASES, changed_copy
from tests.models.ranks import open_ranks
from tests.runner.driver import block_tables, random_tokens

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
DEEPSEEK = ["model.layers.3." + name for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm")]
QWEN = ["mtp." + name for name in ("layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")]
NAMES = {"deepseek_v3": DEEPSEEK, "glm4_moe": DEEPSEEK, "qwen3_5_moe_text": QWEN}


@pytest.fixture(scope="module", params=NAMES)
def headed(request, family, tmp_path_factory):
    """A checkpoint with a head, the model, and the head. Its block is the second layer of another random model."""
    kind, folder = request.param, tmp_path_factory.mktemp("mtp")
    path, (block, *names) = changed_copy(family(kind)[0], folder), NAMES[kind]
    donor = make_checkpoint(folder / "donor", kind, seed=1, num_hidden_layers=3, **CASES[kind])
    model, layer = load_oracle(path), load_oracle(donor).model.layers[1]
    head = MtpLayer(model.config, lambda *_: layer, type(model.model.norm), 1).requires_grad_(False)
    tensors = load_file(path / "model.safetensors")
    for name, part in zip(names, (head.enorm, head.hnorm, head.eh_proj, head.post_norm), strict=True):
        tensors[name + ".weight"] = part.weight.add_(0.2 * torch.randn_like(part.weight))
    for name, tensor in load_file(donor / "model.safetensors").items():
        if ".layers.1." in name:
            tensors[block + name.partition(".layers.1.")[2]] = tensor
    if block.startswith("model."):
        tensors[block + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[block + "shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, path / "model.safetensors")
    edit_json(path / "config.json", num_nextn_predict_layers=1)
    return path, model, head


def guesses(model, head, tokens, count):
    """Each with its probability. The model has run all the tokens but the last."""
    hidden, found = model.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for _ in range(count):
        following, positions = torch.tensor([tokens[1:]]), torch.arange(len(tokens) - 1)[None]
        axes = positions.expand(3, 1, -1) if hasattr(model.model.rotary_emb, "mrope_section") else positions
        output = head(
            model.model.embed_tokens(following), hidden, model.model.rotary_emb(hidden, axes), None, positions, None
        )
        chance, token = model.lm_head(output[0, -1]).softmax(dim=0).max(dim=0)
        found.append((int(token), float(chance)))
        tokens, hidden = [*tokens, int(token)], torch.cat([hidden, output[:, -1:]], dim=1)
    return found


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2}, {"kernels": "reference"}], ids=str)
def test_the_head_guesses_as_transformers_layers_do(headed, layout):
    """The hidden states between the two are kept as bfloat16."""
    (path, model, head), tokens = headed, random_tokens(40)
    greedy = SamplingMetadata(SamplingParams(temperature=0), 0, 0)
    with open_ranks(path, **MTP, **layout) as ranks:
        (table,), start = block_tables(ranks, [48]), 0
        ranks.submit(StepPlan.of([Chunk(0, tokens[:-1], 0, table)]))
        ranks.collect()
        for token, chance in guesses(model, head, tokens, 3):
            found = ranks.propose(StepPlan.of([Chunk(0, tokens[start:], start, table, greedy)]), None)
            assert found == ([token], [pytest.approx(chance, rel=0.1)])
            start, tokens = len(tokens), [*tokens, token]


def test_drafts_change_no_bit_through_prefix_hits_and_preemption(headed):
    checkpoint, bias = open_checkpoint(EngineConfig(model=str(headed[0]))), {5: 30, 6: 29}  # so that guesses are right
    requests = [request(random_tokens(70 + i), 40, seed=i, logprobs=1, logit_bias=bias) for i in range(4)]
    with open_ranks(headed[0], swap_space=0.01, **MTP) as ranks:
        plain = [stream.result for stream in Bench(Limited(ranks), checkpoint).run(*requests)]
        bench = Bench(
            Limited(ranks, num_blocks=11 + 2 * sum(g.width for g in ranks.capabilities.groups[1:])), checkpoint, **MTP
        )
        assert [stream.result for stream in bench.run(*requests)] == plain
    totals = bench.totals
    assert totals.preemptions and totals.cached_tokens and 0 < totals.accepted_tokens < totals.drafted_tokens


@pytest.mark.parametrize(
    ("settings", "warning"), [(MTP, "has no MTP head"), ({"self_draft": True}, "recurrent layers cannot be a draft")]
)
def test_a_draft_that_cannot_run_is_a_warning(family, settings, warning):
    lines = []
    sink = logger.add(lines.append, level="WARNING")
    with LLM(family("qwen3_5_text")[0], **settings) as llm:
        logger.remove(sink)
        (output,) = llm.generate("the the the", SamplingParams(max_tokens=9, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 9 and sum(warning in line for line in lines) == 1
