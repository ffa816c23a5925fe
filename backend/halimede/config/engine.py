"""The engine's settings. Every dialect (flags, model.json, MindIE, LLM's arguments) is read into this."""

import json
import math
import re
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from halimede.config.text import json_or_text
from halimede.protocol.errors import InvalidRequest, LoadError, did_you_mean, first_problem
from halimede.protocol.params import MAX_LOGPROBS, LogprobsMode, SamplingParams

MAX_TAKEN_FRAMES = 4096  # of one video
MAX_LORA_RANK = 1024
_MAX_VIDEOS = 8
DEVICE_SHARE, HOST_SHARE = 0.9, 0.25  # of memory, unless gpu_memory_utilization is given

AT_LOAD = ("int4", "int8", "fp8")
_Stored = Literal[  # vLLM's names. It has several for one format, since they also choose its kernel
    "gguf", "awq", "awq_marlin", "gptq", "gptq_marlin", "gptq_bitblas", "moe_wna16", "auto-round", "compressed-tensors",
    "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4",
]  # fmt: skip
SAMPLING_DEFAULTS = (
    *("temperature", "top_p", "top_k", "repetition_penalty", "min_p", "typical_p"),
    *("presence_penalty", "frequency_penalty"),
)
_OBJECTS = (  # settings that may come as JSON text
    *("limit_mm_per_prompt", "mm_processor_kwargs", "speculative_config", "hf_overrides"),
    *("override_generation_config", "default_chat_template_kwargs", "kv_transfer_config", "pooler_config"),
    "weight_transfer_config",
)
_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


class EngineConfig(BaseModel):
    """Names follow vLLM's engine arguments where it has one. The descriptions are the flags' help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = Field(
        min_length=1, description="a checkpoint folder, a GGUF file or a hub name; NAME:Q4_K_M picks a GGUF"
    )
    tokenizer: str | None = Field(default=None, description="a folder or hub name, in place of the model's tokenizer")
    mmproj: str | None = Field(
        default=None,
        min_length=1,
        description="a GGUF model's image encoder (default: that of its folder or repository)",
    )
    revision: str | None = Field(default=None, min_length=1, description="the hub branch, tag or commit")
    served_model_name: str | None = Field(default=None, description="the name that clients use")
    served_model_aliases: tuple[str, ...] = Field(default=(), description="more names; also after --served-model-name")
    download_dir: str | None = Field(default=None, description="a folder in place of the hub's cache")
    hf_overrides: dict[str, Any] | None = Field(default=None, description="JSON that overrides config.json")
    language_model_only: bool = Field(default=False, description="load no vision encoder, and take no images or videos")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = Field(
        default="auto", description="dummy: random weights"
    )
    model_impl: Literal["auto", "transformers"] = Field(
        default="auto", description="transformers: use its code even for a native family"
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        default="auto", description="pooling: give vectors or labels; auto follows the checkpoint's files"
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        default="auto", description="use the model as an embedder, or as a classifier or reranker"
    )
    pooler_config: dict[str, Any] | None = Field(default=None, description="vLLM's JSON that overrides the pooling")
    trust_remote_code: bool = Field(default=False, description="allow a checkpoint's own code to run")
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = Field(
        default="auto", description="the weights' type; auto keeps the checkpoint's"
    )
    quantization: Literal["int4", "int8", "fp8", _Stored] | None = Field(
        default=None, description="int4, int8 and fp8 quantize at load; others must match the checkpoint"
    )

    device: str = Field(default="auto", description="the kind of device to run on")
    kernels: Literal["auto", "cpu", "gpu", "reference"] = Field(default="auto", description="the kernel back end")
    attn: Literal["default", "paged-attn", "flash-attn", "torch"] = Field(
        default="default", description="the gpu kernels' attention; flash-attn makes 256 the default block size"
    )
    cpu_products: Literal["auto", "float32", "bfloat16"] = Field(
        default="auto", description="auto: bfloat16 on a CPU with a matrix unit; float32 has the same bits on every CPU"
    )
    threads: int | None = Field(default=None, ge=1, description="CPU threads of each rank (default: its share)")
    enforce_eager: bool = Field(default=False, description="do not capture CUDA graphs; no effect on CPU")
    batch_invariant: bool = Field(
        default=False, description="the same bits under any load on a GPU too, at some cost in speed"
    )
    tuning_seconds: float | None = Field(
        default=None,
        ge=0,
        le=86400,
        description="to search further for a GPU's fastest kernels; unset, a first start takes up to 60",
    )

    max_model_len: int | None = Field(default=None, ge=2, description="the limit on prompt plus output tokens")
    allow_long_max_model_len: bool = Field(default=False, description="let max_model_len pass the model's own limit")
    max_input_len: int | None = Field(default=None, ge=1, description="the limit on prompt tokens")
    truncation: Literal["refuse", "cut_end", "cut_start"] = Field(
        default="refuse", description="what happens to a prompt that is too long"
    )
    max_new_tokens: int | None = Field(default=None, ge=1, description="the output limit of requests that set none")
    max_output_len: int | None = Field(default=None, ge=1, description="a cap on every request's output")
    max_logprobs: int = Field(
        default=20, ge=-1, le=MAX_LOGPROBS, description=f"alternatives that a token may list; -1 is {MAX_LOGPROBS}"
    )
    logprobs_mode: LogprobsMode = Field(
        default="raw_logprobs", description="processed: after penalties, temperature and cuts; logits: not normalised"
    )
    max_tokenize_tokens: int = Field(
        default=1 << 20, ge=1, description="the limit on a text that is only tokenized, unless the context is longer"
    )

    chat_template: str | None = Field(default=None, description="a Jinja file, or its text, in place of the model's")
    temperature: float | None = Field(default=None, ge=0, description="the default of text requests")
    top_p: float | None = Field(default=None, gt=0, le=1, description="the default of text requests")
    top_k: int | None = Field(default=None, ge=-1, description="the default of text requests")
    repetition_penalty: float | None = Field(default=None, gt=0, description="the default of text requests")
    generation_config: str = Field(
        default="auto", description="the folder of the generation_config.json with sampling defaults; vllm: none"
    )
    override_generation_config: dict[str, Any] | None = Field(default=None, description="JSON of sampling defaults")
    default_chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, description="JSON of the chat template's variables, for requests that do not set them"
    )
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="gives requests that have no seed one, by their order"
    )
    tool_call_parser: str = Field(default="auto", description="the format of tool calls; auto follows the template")
    reasoning_parser: str = Field(
        default="auto", description="the format of reasoning; naming one takes it out of every chat reply's text"
    )

    allowed_media_domains: tuple[str, ...] = Field(default=(), description="hosts that media may be fetched from")
    allowed_local_media_path: str | None = Field(
        default=None, min_length=1, description="a folder that media may be read from"
    )
    limit_mm_per_prompt: int = Field(default=16, ge=0, description='images in a prompt; also {"image": N, "video": M}')
    max_image_pixels: int = Field(default=64_000_000, ge=1, le=89_000_000, description="the limit on width x height")
    max_image_bytes: int = Field(default=32 << 20, ge=1, description="the limit on an image's file")
    media_timeout: float = Field(default=10, gt=0, le=3600, description="seconds to fetch all of a prompt's URLs")
    mm_processor_kwargs: dict[str, Any] | None = Field(
        default=None, description="JSON that overrides preprocessor_config.json"
    )

    video_num_frames: int | None = Field(
        default=None, ge=1, le=MAX_TAKEN_FRAMES, description="frames taken of a video; with video_fps, at most"
    )
    video_fps: float | None = Field(default=None, gt=0, le=1000, description="frames taken of each second of a video")
    video_min_pixels: int | None = Field(default=None, ge=1, le=89_000_000, description="smaller frames are enlarged")
    video_max_pixels: int | None = Field(default=None, ge=1, description="larger frames are reduced")
    max_videos: int | None = Field(
        default=None, ge=0, description=f"videos in a prompt (default: {_MAX_VIDEOS}, or none if it may have no images)"
    )
    max_video_bytes: int = Field(default=2 << 30, ge=1, description="the limit on a video's file")
    max_video_seconds: float = Field(default=4 * 3600, gt=0, le=1e6, description="the limit on a video's length")
    max_video_frames: int = Field(default=1_000_000, ge=1, description="the limit on the frames in a video's file")
    max_decoded_pixels: int = Field(
        default=500_000_000_000, ge=1, description="the limit on the pixels that sampling a video has to decode"
    )
    video_timeout: float = Field(default=300, gt=0, description="seconds to decode all of a prompt's videos")

    max_num_seqs: int = Field(default=256, ge=1, description="requests that run at once; more on a large GPU")
    max_num_batched_tokens: int = Field(default=512, ge=1, description="the token budget of a step; more on a GPU")
    max_num_prefills: int | None = Field(default=None, ge=1, description="requests that read their prompt in a step")
    max_queue_size: int = Field(default=4096, ge=1, description="waiting requests; more are refused as overloaded")
    scheduling_policy: Literal["fcfs", "priority"] = Field(
        default="fcfs", description="priority: let the gateway's callers set a request's priority"
    )

    speculative_config: dict[str, Any] | None = Field(
        default=None, description="vLLM's JSON for a draft model or n-grams; the output stays the same"
    )
    draft_model: str | None = Field(default=None, min_length=1, description="a small model with the same vocabulary")
    self_draft: bool = Field(default=False, description="draft with an int4 copy of the model, made at load")
    num_draft_tokens: int | None = Field(
        default=None, ge=0, description="the most tokens in a draft (default: 7); alone, it drafts from n-grams"
    )

    enable_lora: bool = Field(default=False, description="let requests choose LoRA adapters")
    lora_modules: tuple[str, ...] = Field(default=(), description="adapters, each as NAME=PATH; implies --enable-lora")
    max_loras: int | None = Field(
        default=None, ge=1, le=256, description="adapters in one step (default: those of --lora-modules, from 1 to 8)"
    )
    max_lora_rank: int = Field(default=16, ge=1, le=MAX_LORA_RANK, description="the highest rank of an adapter")
    max_cpu_loras: int | None = Field(default=None, ge=1, description="adapters kept in host memory (default: as many)")
    allow_runtime_lora_updating: bool = Field(default=False, description="let clients load and unload adapters")

    block_size: int = Field(default=16, ge=16, le=256, multiple_of=16, description="tokens per KV block")
    num_blocks: int | None = Field(default=None, ge=1, description="KV blocks (default: sized from memory)")
    kv_cache_memory_bytes: int | None = Field(default=None, ge=1, description="KV cache size of each rank")
    gpu_memory_utilization: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description=f"the share of device memory (default: {DEVICE_SHARE}), or of available RAM for the KV cache "
        f"(default: {HOST_SHARE}, or one full context if that is more)",
    )
    kv_cache_dtype: Literal["auto", "float32", "float16", "bfloat16", "int8", "fp8"] = Field(
        default="auto",
        description="auto is the weights' type, or float16 on a CPU without a matrix unit; "
        "fp8 is int8 on a device without it",
    )
    enable_prefix_caching: bool = Field(default=True, description="reuse the KV blocks of earlier prompts")
    swap_space: float = Field(default=0, ge=0, description="GiB of host memory on each rank for preempted requests")
    max_swaps_per_step: int | None = Field(default=None, ge=0, description="preempted requests moved there in a step")
    kv_offloading_size: float = Field(
        default=0,
        ge=0,
        description="GiB of host memory, for all ranks together, that keep the blocks of ended requests",
    )
    kv_offloading_path: str | None = Field(
        default=None, min_length=1, description="a folder that keeps them too, also over a restart"
    )
    kv_offloading_disk_size: float = Field(default=32, gt=0, description="GiB that this folder may hold")

    tensor_parallel_size: int = Field(default=1, ge=1, description="ranks that share each layer")
    pipeline_parallel_size: int = Field(default=1, ge=1, description="stages that the layers are cut into")
    enable_expert_parallel: bool = Field(
        default=False, description="give each tensor-parallel rank whole experts, in place of a slice of every one"
    )
    data_parallel_size: int = Field(default=1, ge=1, description="replicas of the engine")
    device_ids: tuple[tuple[int, ...], ...] | None = Field(
        default=None, description="a device group per replica, as in 0,1;2,3"
    )
    nnodes: int | None = Field(default=None, ge=1, description="machines (default: one per stage, given a node rank)")
    node_rank: int | None = Field(default=None, ge=0, description="this machine's number; node 0 serves")
    master_addr: str = Field(
        default="127.0.0.1", min_length=1, description="the address at which the other nodes reach node 0"
    )
    master_port: int = Field(default=29500, ge=1, le=65535, description="the port at which the nodes meet")

    kv_transfer_config: dict[str, Any] | None = Field(
        default=None, description="vLLM's JSON, to read prompts on one server and decode on another"
    )

    enable_rollout_api: bool = Field(
        default=False, description="let clients pause the server, put it to sleep and change its weights"
    )
    weight_transfer_config: dict[str, Any] | None = Field(
        default=None, description='to take weights from a trainer over torch.distributed: {"backend": "nccl"}, or gloo'
    )

    rank_timeout: float = Field(default=15, gt=0, description="seconds of silence after which a rank counts as lost")
    step_timeout: float = Field(default=300, gt=0, description="seconds after which a step counts as hung")
    recovery_timeout: float = Field(
        default=60, ge=0, description="seconds that waiting requests are kept while no replica serves"
    )
    response_rate: int | None = Field(
        default=None, ge=1, description="responses a second, past which Triton merges tokens (default: 60 a core)"
    )
    shutdown_timeout: float | None = Field(
        default=None,
        ge=0,
        le=86400,
        description="seconds that open requests get after SIGTERM (default: all they need)",
    )

    enable_log_requests: bool = Field(default=False, description="log each request, with its prompt")
    enable_log_outputs: bool = Field(default=False, description="log each request's output when it ends")
    max_log_len: int | None = Field(default=None, ge=0, description="characters or ids of each text in those lines")

    def __init__(self, /, **values: Any) -> None:
        if other := values.pop("speculative_tokens", None):  # stored files have 0 for unset
            if values.get("num_draft_tokens") not in (None, other):
                raise LoadError(
                    f"num_draft_tokens: {values['num_draft_tokens']} contradicts speculative_tokens: {other}"
                )
            values["num_draft_tokens"] = other
        if values.get("attn") == "flash-attn":
            values.setdefault("block_size", 256)
        if isinstance(limits := json_or_text(values.get("limit_mm_per_prompt")), dict) and "video" in limits:
            values["max_videos"] = _count(limits["video"], None)
        try:
            super().__init__(**values)
        except ValidationError as error:
            name, cause = first_problem(error)
            cause += did_you_mean(name, type(self).model_fields) if cause == "is not supported" else ""
            raise LoadError(": ".join(filter(None, (name, cause)))) from None

    @field_validator("*", mode="before")
    @classmethod
    def _no_boolean_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("must not be a boolean")
        return value

    @field_validator("*")
    @classmethod
    def _plain_json(cls, value: Any) -> Any:
        """The settings reach Triton's stub and the ranks as JSON, and names among them reach the system."""
        try:
            text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except TypeError as error:
            raise ValueError(f"must hold only what JSON can: {error}") from None
        if re.search("[\ud800-\udfff]", text) or (isinstance(value, str) and "\0" in value):
            raise ValueError("must be valid Unicode, with no NUL")
        return value

    @field_validator("dtype", "kv_cache_dtype", mode="before")
    @classmethod
    def _usual_name(cls, value: Any) -> Any:
        return _DTYPE_ALIASES.get(value, value) if isinstance(value, str) else value

    @field_validator("device_ids", mode="before")
    @classmethod
    def _device_groups(cls, value: Any) -> Any:
        """Also as text, as one id, or as a flat list, which is one group."""
        if isinstance(value, str):
            return parse_device_groups(value)
        ids = [value] if isinstance(value, int) else value
        if not isinstance(ids, list | tuple) or any(isinstance(each, list | tuple) for each in ids):
            return ids
        return [ids] if ids else ids

    @field_validator("lora_modules", mode="before")
    @classmethod
    def _adapter_entries(cls, value: Any) -> Any:
        """Also as one text, as a mapping of names to paths, or as vLLM's objects."""
        if isinstance(value, dict):
            value = [{"name": name, "path": path} for name, path in value.items()]
        entries = value if isinstance(value, list | tuple) else [value]
        return [json.dumps(entry, default=str) if isinstance(entry, dict) else entry for entry in entries]

    @field_validator("allowed_media_domains", mode="before")
    @classmethod
    def _host_names(cls, value: Any) -> Any:
        given = value if isinstance(value, list | tuple) else [] if value is None else [value]
        hosts = [host for each in given for host in str(each).lower().replace(",", " ").split()]
        if not all(re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?", host) for host in hosts):
            raise ValueError("takes host or host:port, with no scheme, path or wildcard")
        return hosts

    @field_validator(*_OBJECTS, mode="before")
    @classmethod
    def _vllm_object(cls, value: Any, info: ValidationInfo) -> Any:
        value = json_or_text(value)
        if info.field_name != "limit_mm_per_prompt" or not isinstance(value, dict):
            return value
        if value.keys() - {"image", "video", "audio"}:
            raise ValueError("its keys must be image, video or audio")
        return _count(value.get("image", {}), cls.model_fields["limit_mm_per_prompt"].default)

    @model_validator(mode="after")
    def _pixels_in_order(self) -> "EngineConfig":
        if self.video_min_pixels and self.video_max_pixels and self.video_min_pixels > self.video_max_pixels:
            raise ValueError("video_min_pixels must not be above video_max_pixels")
        return self

    @model_validator(mode="after")
    def _features_agree(self) -> "EngineConfig":
        if self.offloads and not self.enable_prefix_caching:
            raise ValueError("kv_offloading_size and kv_offloading_path need enable_prefix_caching")
        if self.weight_transfer_config not in (None, {}, {"backend": "nccl"}, {"backend": "gloo"}):
            raise ValueError("weight_transfer_config takes only a backend, nccl or gloo; ipc would need pickle")
        return self

    @property
    def ranks(self) -> int:
        """Of one replica."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def offloads(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_offloading_path)

    @property
    def image_limit(self) -> int:
        return 0 if self.language_model_only else self.limit_mm_per_prompt

    @property
    def video_limit(self) -> int:
        if self.language_model_only or self.max_videos is None:
            return _MAX_VIDEOS if self.image_limit else 0
        return self.max_videos

    @property
    def logprobs_limit(self) -> int:
        return MAX_LOGPROBS if self.max_logprobs == -1 else self.max_logprobs

    @property
    def drain_seconds(self) -> float:
        return math.inf if self.shutdown_timeout is None else self.shutdown_timeout

    @property
    def output_cap(self) -> int | None:
        """As in vLLM, max_new_tokens in override_generation_config caps every request."""
        caps = self.max_output_len, (self.override_generation_config or {}).get("max_new_tokens")
        return min(filter(None, caps), default=None)

    @field_validator("override_generation_config")
    @classmethod
    def _sampling_defaults(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        for key in (value or {}).keys() - {*SAMPLING_DEFAULTS, "max_new_tokens"}:
            raise ValueError(f"{key!r:.80} is not one of {', '.join(SAMPLING_DEFAULTS)} and max_new_tokens")
        try:
            SamplingParams(**{key.replace("_new", ""): each for key, each in (value or {}).items()})
        except InvalidRequest as error:
            raise ValueError(f"{error.field}: {error.message}") from None
        if type(cap := (value or {}).get("max_new_tokens", 1)) is not int or cap < 1:
            raise ValueError("max_new_tokens must be a positive integer")
        return value


def _count(limit: Any, default: int | None) -> Any:
    """One medium's entry in vLLM's limit_mm_per_prompt. Its other keys size vLLM's dummy inputs."""
    return limit.get("count", default) if isinstance(limit, dict) else limit


def parse_device_groups(text: str) -> tuple[tuple[int, ...], ...]:
    """`01;23;` is a digit per device, as MindIE writes it. With a comma anywhere, ids are numbers: `0,1;10,11`."""
    groups = [group.strip() for group in text.strip().removesuffix(";").split(";")]
    if not all(re.fullmatch(r"[0-9]{1,10}(\s*,\s*[0-9]{1,10})*,?", group) for group in groups):
        raise ValueError("expected device groups such as '01;' or '0,1;10,11'")
    return tuple(tuple(map(int, re.findall(r"[0-9]+" if "," in text else r"[0-9]", group))) for group in groups)
