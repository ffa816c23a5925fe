"""What a model would do on this host, from its small files alone."""

from dataclasses import dataclass, field

import torch

from halimede.config.checkpoint import Checkpoint, open_checkpoint
from halimede.config.engine import DEVICE_SHARE, EngineConfig
from halimede.config.host import available_memory
from halimede.config.hub import given_tokenizer
from halimede.config.speculation import with_verifier
from halimede.llm.assemble import check_settings
from halimede.models.registry import check_layout
from halimede.processing.chat.template import load_chat_template
from halimede.processing.processor import load_processor
from halimede.processing.replies.formats import REASONING_FORMATS
from halimede.processing.replies.response_template import chosen_source
from halimede.processing.tokenizer import load_tokenizer
from halimede.protocol.errors import LoadError
from halimede.runner.loading.defaults import accelerator
from halimede.runner.loading.survey import Survey, survey

FITTING_TOKENS = 8192  # a layout fits if it holds the weights, and one sequence of this length


@dataclass
class Fit:
    device: str
    memory_bytes: int  # that it may use of each device
    tensor_parallel_size: int
    pipeline_parallel_size: int


@dataclass
class Inspection:
    model: str
    runs: bool = False
    native: bool = False
    batched: bool = False
    reason: str | None = None  # why it does not run, or is not batched
    model_type: str | None = None
    task: str | None = None
    images: bool = False
    formats: dict[str, float] = field(default_factory=dict)  # each one's share of the weights
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    max_model_len: int | None = None
    parameters: int | None = None
    weight_bytes: int | None = None
    token_bytes: int | None = None  # of the cache, for each token of a sequence of max_model_len
    layout: Fit | None = None  # the smallest that fits this host, if one does


def inspect_model(config: EngineConfig) -> Inspection:
    found = Inspection(config.model)
    try:
        check_settings(config := with_verifier(config))
        checkpoint = open_checkpoint(config, weights=False)
        about = survey(config, checkpoint)
        _find_parsers(config, checkpoint, about, found)
    except LoadError as error:
        found.reason = str(error)
        return found
    found.runs, found.native, found.batched, found.reason = True, about.native, not about.unbatched, about.unbatched
    found.model_type, found.images = checkpoint.config.get("model_type"), about.images
    found.task = checkpoint.pooling.task if checkpoint.pooling else "generate"
    found.parameters, found.weight_bytes = about.formats.total(), about.weight_bytes
    found.formats = {name: count / found.parameters for name, count in about.formats.most_common()}
    found.max_model_len = length = checkpoint.max_model_len
    found.token_bytes, found.layout = about.cache_bytes(length) // length, _smallest_layout(config, checkpoint, about)
    return found


def _find_parsers(config: EngineConfig, checkpoint: Checkpoint, about: Survey, found: Inspection) -> None:
    """A folder with no tokenizer has nothing more to check."""
    folder = given_tokenizer(config) or checkpoint.path
    if (tokenizer := load_tokenizer(folder, config.trust_remote_code)) is None:
        return
    if about.images:
        load_processor(config, checkpoint)
    if chosen_source(config, tokenizer.settings):
        found.tool_call_parser = found.reasoning_parser = "hf"
    elif template := load_chat_template(folder, tokenizer, config):
        named = (name for name, style in REASONING_FORMATS.items() if style == template.traits.reasoning)
        found.tool_call_parser = template.traits.family or "hermes"
        found.reasoning_parser = next(named, None) if config.reasoning_parser == "auto" else config.reasoning_parser


def _smallest_layout(config: EngineConfig, checkpoint: Checkpoint, about: Survey) -> Fit | None:
    """The fewest devices, with as much tensor parallelism as the model allows. A CPU's ranks share one memory."""
    needed = about.weight_bytes + about.cache_bytes(min(checkpoint.max_model_len, FITTING_TOKENS))
    if (kind := accelerator(config)) is None:
        return Fit("cpu", available_memory(), 1, 1) if needed <= available_memory() else None
    module = torch.get_device_module(kind)
    sizes = [module.get_device_properties(index).total_memory for index in range(module.device_count())]
    room = int(min(sizes) * (config.gpu_memory_utilization or DEVICE_SHARE))
    for ranks in range(-(-needed // room), len(sizes) + 1):
        for stages in (stages for stages in range(1, ranks + 1) if ranks % stages == 0):
            try:
                if about.native:
                    check_layout(checkpoint, ranks // stages, stages)
            except LoadError:
                continue
            return Fit(kind, room, ranks // stages, stages)
    return None
