"""vLLM's launch lines and arguments, and the settings that they brought."""

import json
import re
import shlex
from contextlib import suppress

import pytest
from loguru import logger

from halimede import LLM, InvalidRequest, LoadError, SamplingParams, cli
from halimede.cli.launch_line import launch_config
from halimede.config import vllm
from halimede.config.checkpoint import open_checkpoint, rope_settings
from halimede.config.engine import EngineConfig
from halimede.config.speculation import read_speculation
from tests.llm.scripted import write_folder
from tests.processing.replies.model import USER, Model
from tests.servers import ROOT

SAMPLES = ROOT.parent / "shared/samples/launch-lines.jsonl"


@pytest.fixture
def said():
    lines = []
    sink = logger.add(lines.append, format="{message}")
    yield lines
    logger.remove(sink)


def settings(line):
    values = launch_config(cli.parse(["serve", *shlex.split(line)])).model_dump(exclude_unset=True)
    assert values.pop("model") == "m"
    return values


NAMES = {"served_model_name": "a", "served_model_aliases": ("b", "c")}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --tensor-parallel 4 --max_model 32k", {"tensor_parallel_size": 4, "max_model_len": 32000}),
        ("m --limit-mm-per-prompt.video 0 --limit_mm_per_prompt.image=3", {"limit_mm_per_prompt": 3, "max_videos": 0}),
        ("""m --limit-mm '{"image": {"count": 2}, "video": 1}'""", {"limit_mm_per_prompt": 2, "max_videos": 1}),
        ("""m --media-io-kwargs '{"video": {"num_frames": 32, "fps": 2}}'""", {"video_num_frames": 32, "video_fps": 2}),
        ("m --media-io-kwargs.video.num_frames -1 --video-max-pixels 200704", {"video_max_pixels": 200704}),
        (
            "m -cc.pass_config.fuse=True -O3 -ep --no-enable-chunked-prefill --cudagraph-capture-sizes 1 2",
            {"enable_expert_parallel": True},
        ),
        (
            """m -sc '{"method": "ngram"}' --speculative-config.prompt_lookup_max 3 --spec-tokens 2""",
            {"speculative_config": {"method": "ngram", "prompt_lookup_max": 3, "num_speculative_tokens": 2}},
        ),
        (
            "m --hf-overrides.a_b.c 2K --hf-overrides.architectures+ X,Y --rope-theta 5",
            {"hf_overrides": {"a_b": {"c": 2048}, "architectures": ["X", "Y"], "rope_theta": 5}},
        ),
        ("m --served-model-name a b c --port 1", NAMES),
        ("--model m --served-model=a b c", NAMES),
        ("--served-model-name a b c m", NAMES),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("m --max-model-len -1 --block-size 1 --load-format fastsafetensors --no-enable-prompt-embeds", {}),
        ("m --runner generate --no-enable-lora", {"runner": "generate", "enable_lora": False}),
        ("m --kv-cache-dtype fp8 --num-gpu-blocks-override 9", {"kv_cache_dtype": "fp8", "num_blocks": 9}),
        ("m --structured-outputs-config.reasoning_parser qwen3", {"reasoning_parser": "qwen3"}),
        ("m --chat-template '{{ a.b }}' --seed -1", {"chat_template": "{{ a.b }}", "seed": -1}),
    ],
)
def test_vllms_syntax(line, expected):
    assert settings(line) == expected


def test_several_keys():
    assert cli.parse(["serve", "m", "--api-key", "a", "b", "--api-key", "c"]).api_key == ["a", "b", "c"]


def test_one_line_lists_the_flags_that_have_no_effect(said):
    settings("m -ep --attention-backend X --max-num-seqs 2 --limit-mm-per-prompt.audio 1")
    (line,) = said
    assert set(re.findall(r"--[\w.-]+", line)) == {
        "--attention-backend",
        "--limit-mm-per-prompt.audio",
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--enable-prompt-embeds", "enable_prompt_embeds: .*embeddings as input"),
        ("--task transcription", "task: .*transcription"),
        ("--logprobs-mode odds", "logprobs_mode"),
        ("--weight-transfer-config.backend ipc", "pickle"),
        ("-dpl 4", "data_parallel_size_local"),
        ("--tool-call-parser nobodys", "tool_call_parser"),
        ("--override-generation-config.do_sample true", "do_sample"),
        ("--override-generation-config.top_p 7", "top_p"),
        ("--hf-overrides.a", "needs a value"),
        ("--media-io-kwargs.video.max_duration 9", "video takes num_frames and fps, and not 'max_duration'"),
        ("--video-min-pixels 9 --video-max-pixels 8", "video_min_pixels must not be above"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(line, words):
    with pytest.raises(LoadError, match=words):
        settings(f"m {line}")


def test_no_flag_is_both_ours_and_in_vllms_table():
    assert not vllm.ARGUMENTS.keys() & EngineConfig.model_fields.keys()


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample lines")
def test_serve_and_repository_take_every_sample_line(tmp_path):
    for words in map(json.loads, SAMPLES.read_text().splitlines()):
        config = launch_config(cli.parse(["serve", "m", *words]))
        assert launch_config(cli.parse(["repository", "m", str(tmp_path), *words]), serves=False) == config


CONFIG = """# From a recipe
model: other
max_model_len: 4k
served-model-name: [a, b, c]
enable-prefix-caching: false
no-enable-chunked-prefill: true
api-key: 007
compilation-config: '{"level": 3}'
hf-overrides:
  rope_theta: 5
tensor-parallel-size: 2
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_gives_flags_and_typed_ones_win(tmp_path, encoding, newline):
    (file := tmp_path / "c.yaml").write_text(CONFIG, encoding, newline=newline)
    from_file = {"max_model_len": 4000, "enable_prefix_caching": False, "hf_overrides": {"rope_theta": 5}}
    assert settings(f"m -tp 4 --config {file}") == from_file | NAMES | {"tensor_parallel_size": 4}
    args = cli.parse(["serve", f"--config={file}"])
    assert (args.model, args.api_key) == ("other", ["007"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-modl-len: 1", "did you mean --max-model-len"),
        ("port: 1\nport: 2", "line 2"),
        ("- a", "must map"),
        ("a: [", "line"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, text, words):
    (file := tmp_path / "c.yaml").write_text(text)
    with pytest.raises(LoadError, match=f"c.yaml: .*{words}"):
        settings(f"m --config {file}")


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    "stored", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_rope_override_keeps_the_base_in_any_layout(tmp_path, stored, key, nested):
    text = {"vocab_size": 1003, "max_position_embeddings": 1024} | stored
    write_folder(tmp_path, **{"text_config": text} if nested else text)
    checkpoint = open_checkpoint(EngineConfig(model=str(tmp_path), hf_overrides={key: YARN}, max_model_len=4096))
    assert rope_settings(checkpoint.text_config) == YARN | {"rope_theta": 5e5}


def test_sampling_and_template_defaults(tmp_path):
    (other := tmp_path / "other").mkdir()
    write_folder(other, generation={"top_k": 3, "top_p": 0.5})
    options = {"generation_config": str(other), "override_generation_config": {"top_p": 0.9, "max_new_tokens": 7}}
    options |= {"chat_template": "{{ mood }}", "default_chat_template_kwargs": '{"mood": "calm"}'}
    model = Model(write_folder(tmp_path, generation={"temperature": 0.1}), **options)
    assert (model.inputs.defaults, model.inputs.config.output_cap) == ({"top_k": 3, "top_p": 0.9}, 7)
    assert (model.prompt([USER]), model.prompt([USER], chat_template_kwargs={"mood": "wild"})) == ("calm", "wild")


def test_llm_takes_vllms_arguments(tiny_model):
    def run(**more):
        with LLM(tiny_model, tokenizer_mode="auto", disable_log_stats=True, enable_chunked_prefill=True, **more) as llm:
            outputs = llm.generate(["a", "a"], SamplingParams(max_tokens=8, ignore_eos=True))
            tokenizer, chat = llm.get_tokenizer(), llm.tokenize([USER])
            assert tokenizer.apply_chat_template([USER], add_generation_prompt=True)["input_ids"] == chat
            assert llm.get_default_sampling_params().top_k == 50
        times = outputs[0].metrics
        assert times.arrival_ts <= times.queued_ts <= times.scheduled_ts <= times.first_token_ts < times.last_token_ts
        assert times.num_generation_tokens == 8
        return [output.outputs[0].token_ids for output in outputs]

    first = run(seed=1, top_k=50)
    assert first == run(seed=1, top_k=50) != run(seed=2, top_k=50) and first[0] != first[1]
    with pytest.raises(LoadError, match="enable_prompt_embeds"):
        LLM(tiny_model, enable_prompt_embeds=True)


def test_an_override_reaches_both_backends(tiny_model):
    def scores(**more):
        with LLM(tiny_model, dtype="float32", kv_cache_dtype="float32", **more) as llm:
            (output,) = llm.generate([list(range(5, 45))], SamplingParams(max_tokens=0, prompt_logprobs=0))
        return [next(iter(each.values())).logprob for each in output.prompt_logprobs[1:]]

    changed = scores(hf_overrides={"rope_theta": 50.0})
    assert changed == pytest.approx(scores(rope_theta=50.0, model_impl="transformers"), abs=1e-3)
    assert changed != pytest.approx(scores(), abs=1e-2)


def test_language_model_only_loads_no_encoder(tmp_path):
    from safetensors.torch import load_file, save_file

    from tests.pictures import conversation, make_image_checkpoint, noise

    model = make_image_checkpoint(tmp_path, "idefics3")
    tensors = load_file(model / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "vision" not in name}, model / "model.safetensors")
    with LLM(model, language_model_only=True) as llm:
        assert llm.chat(conversation("hi"), SamplingParams(max_tokens=2))[0].outputs[0].token_ids
        with pytest.raises(InvalidRequest, match="image"):
            llm.chat(conversation(noise(8, 8)))


@pytest.mark.parametrize(
    "flag",
    [
        *("--cpu-offload-gb 4", "--kv-offloading-backend lmcache", "--video-pruning-rate 0.5"),
        *("--logging-config log.json", "--kv-cache-metrics", "--headless"),
        *("--lora-target-modules q_proj", "--structured-outputs-config.disable_additional_properties true"),
    ],
)
def test_a_flag_that_asks_for_a_missing_feature_is_never_idle(flag):
    with pytest.raises(LoadError, match="Halimede lacks"):
        settings(f"m {flag}")


def test_such_flags_may_ask_for_nothing():
    assert settings("m --no-enable-sleep-mode --cpu-offload-gb 0 --headless --node-rank 1") == {"node_rank": 1}


@pytest.mark.parametrize(
    "line", ["api-key:", 'api-key: ""', "api_key: []", "ssl-certfile:", "revision:", "enable-log-requests:"]
)
def test_a_blank_guard_in_a_file_is_an_error(tmp_path, line):
    (tmp_path / "flags.yaml").write_text(f"port: 1\n{line}\n")
    with pytest.raises(LoadError, match="is empty"):
        cli.parse(["serve", "m", "--config", str(tmp_path / "flags.yaml")])


@pytest.mark.parametrize(
    ("flags", "variable"),
    [([], "HALIMEDE_API_KEY"), ([], "VLLM_API_KEY"), (["--ssl-certfile="], "X"), (["--host="], "X")],
)
def test_so_is_an_empty_flag_or_variable(monkeypatch, capsys, flags, variable):
    monkeypatch.setenv(variable, "")
    monkeypatch.setattr("halimede.serving.launcher.launch.serve_in_process", lambda *_: None)
    with suppress(SystemExit):
        cli.main(["serve", "m", "--no-triton", *flags])
    assert "is empty" in capsys.readouterr().err


def test_max_logprobs_moves_the_limit(tiny_model):
    with LLM(tiny_model, max_logprobs=50, num_blocks=64) as llm:
        few, many = (llm.generate([5, 6], SamplingParams(max_tokens=1, temperature=0, logprobs=n))[0] for n in (3, 50))
        (few,), (many,) = few.outputs[0].logprobs, many.outputs[0].logprobs
        values = [each.logprob for each in many.values()]
        assert len(many) == 50 and list(many.items())[:3] == list(few.items()) and values == sorted(values)[::-1]
        with pytest.raises(InvalidRequest, match="max_logprobs, is 50"):
            llm.generate([5, 6], SamplingParams(logprobs=51))


@pytest.mark.parametrize(
    ("available", "settings", "tokens"),
    [(40_960, {}, 10_240), (2048, {}, 1024), (40_960, {"gpu_memory_utilization": 0.5}, 20_480)],
)
def test_a_cpus_cache_takes_a_quarter_of_the_memory_or_one_context(
    tiny_model, said, monkeypatch, available, settings, tokens
):
    token_bytes = 5 * 2 * 2 * 16 * 2
    monkeypatch.setattr("halimede.runner.memory.plan.available_memory", lambda: available * token_bytes)
    LLM(tiny_model, **settings).close()
    assert any(f"KV cache of {tokens:,} tokens ({tokens * token_bytes:,} bytes)" in line for line in said)


def test_lists_in_a_config_file_are_lists_and_typed_ones_replace_them(tmp_path):
    lists = "api-key: [old, older]\nserved-model-aliases: [a, b]\ndisable-access-log-for-endpoints: [/a, /b]"
    (file := tmp_path / "c.yaml").write_text(lists)
    args = cli.parse(["serve", "m", f"--config={file}", "--api_key", "new"])
    assert (args.api_key, launch_config(args).served_model_aliases) == (["new"], ("a", "b"))
    assert args.disable_access_log_for_endpoints == "/a,/b"


def test_a_rope_override_is_for_full_attention_where_each_kind_of_layer_has_its_own(family):
    def ropes(**overrides):
        return open_checkpoint(EngineConfig(model=str(family("gemma4_text")[0]), hf_overrides=overrides)).config[
            "rope_parameters"
        ]

    stored, changed = ropes(), ropes(rope_theta=50.0)
    assert changed["sliding_attention"] == stored["sliding_attention"]
    assert changed["full_attention"] == stored["full_attention"] | {"rope_theta": 50.0}


def test_a_draft_is_not_taken_for_a_head_by_a_part_of_a_word_and_gets_no_mmproj():
    speculation = read_speculation(EngineConfig(model="m.gguf", mmproj="p.gguf", draft_model="owner/NeuralBeagle14-7B"))
    assert (speculation.draft.model, speculation.draft.mmproj) == ("owner/NeuralBeagle14-7B", None)


def test_none_is_unset_and_a_value_outside_json_is_named(tiny_model):
    with LLM(tiny_model, block_size=None, lora_modules=None, num_blocks=16) as llm:
        assert llm.engine.config.block_size == 16
    with pytest.raises(LoadError, match="speculative_config: must hold only what JSON can"):
        LLM(tiny_model, speculative_config={"model": tiny_model})
