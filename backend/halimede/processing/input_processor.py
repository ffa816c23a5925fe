"""The way in: a request's text, messages, images and settings become engine requests, which hold only tokens."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import SAMPLING_DEFAULTS, EngineConfig
from halimede.config.gguf_settings import UNAPPLIED_KEY
from halimede.config.text import read_json
from halimede.processing.allowed import AllowedTokens, token_mask
from halimede.processing.excerpts import Side, excerpt
from halimede.processing.processor import Prompt, load_processor
from halimede.processing.replies.planner import ReplyPlanner
from halimede.processing.tools import read_tools
from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest, LoadError, context_overflow, numbered
from halimede.protocol.media import Video
from halimede.protocol.params import TEXT_FIELDS, SamplingParams
from halimede.protocol.request import EngineRequest

MAX_PROMPT_CHARACTERS = 4_000_000  # of all the prompts of a request

_FLAG_DEFAULTS = ("temperature", "top_p", "top_k", "repetition_penalty")
_CHECKPOINT_DEFAULTS = (*_FLAG_DEFAULTS, "min_p", "typical_p")


class TokenRoom(NamedTuple):
    """How many of a text's tokens can be of use."""

    tokens: int
    side: Side | None  # that loses the others; with None, the text is refused


class InputProcessor:
    """Thread-safe. Its methods tokenize and compile, so keep them off the engine's thread and off event loops."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.processor = load_processor(config, checkpoint)
        self.tokenizer = tokenizer = self.processor.tokenizer
        self.defaults = sampling_defaults(config, checkpoint)
        # Chat templates end a turn with the tokenizer's end token, which config.json does not always list.
        own_end = tokenizer.eos_id if tokenizer else None
        self.end_tokens = checkpoint.eos_token_ids | {
            t for t in [own_end] if t is not None and t < checkpoint.vocab_size
        }
        self._most_tokens = max(config.max_tokenize_tokens, checkpoint.max_model_len)  # of any one text
        self._planner = ReplyPlanner(self.processor, self.end_tokens)

    def prompts(self, request: schema.PromptRequest, room: TokenRoom | None = None) -> list[tuple[str | None, Prompt]]:
        """Each prompt's text, where it had one, and its ids. Of a text far beyond `room`, only a part is tokenized."""
        limit = self._most_tokens
        sources: list[str | list[int]] = request.prompts or []
        images: list[Any] = [*request.images, *map(Video, request.videos)]
        field = "prompt" if request.messages is None else "messages"
        if request.messages is not None:
            read_tools(request.tools or [])
            text, images = self.processor.apply_chat_template(request)
            sources = [text]
        add_special = request.messages is None if request.add_special_tokens is None else request.add_special_tokens

        texts = [source for source in sources if isinstance(source, str)]
        if (total := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
            problem = f"has {total} characters, and the limit is {MAX_PROMPT_CHARACTERS}"
            raise context_overflow(field, self.checkpoint.max_model_len, problem)
        prompts: list[tuple[str | None, Prompt]] = []
        for index, source in enumerate(sources):
            with numbered(index, len(sources)):
                if isinstance(source, str):
                    needed = self._needed_part(source, field, room or TokenRoom(limit, None), bool(images))
                    prompt = self.processor.process(needed, images, add_special)
                    if room is None and len(prompt.token_ids) > limit:
                        raise self._too_long(field, limit)
                    prompts.append((self.processor.as_written(source), prompt))
                else:
                    prompts.append((None, Prompt(source)))
        return prompts

    def process(self, request: schema.GenerateRequest) -> list[EngineRequest]:
        """One for each of the request's choices, in order. Only a prompt's first sample scores the prompt."""
        request.sampling.check_search()
        params = self._with_defaults(request.sampling)
        if (total := params.n * len(request.prompts or [0])) > schema.MAX_PROMPTS:
            raise InvalidRequest("n", f"asks for {total} choices in all, and the limit is {schema.MAX_PROMPTS}")
        if params.stop:
            self.processor.need_tokenizer("stop")
        if params.stop and not params.detokenize:
            raise InvalidRequest("detokenize", "must be true with stop strings")

        values = {name: getattr(params, name) for name in params.model_fields_set - TEXT_FIELDS}
        if not params.ignore_eos and (unlisted := self.end_tokens - self.checkpoint.eos_token_ids):
            values["stop_token_ids"] = [*params.stop_token_ids, *unlisted]
        results: list[EngineRequest] = []
        prompts = self.prompts(request, self._room(params))
        replies = self._planner.plan(request, params, prompts)
        allowed = params.allowed_token_ids and token_mask(params.allowed_token_ids, self.checkpoint.vocab_size)
        for index, ((text, prompt), reply) in enumerate(zip(prompts, replies, strict=True)):
            with numbered(index, len(prompts)):
                ids = self._truncated(prompt, params)
            salt = (request.cache_salt or "").encode(errors="surrogatepass")  # for the cache of encoded images
            media = [replace(item, digest=sha256(item.digest + salt).digest()) for item in prompt.media]
            for sample in range(params.n):
                if params.seed is not None:
                    values["seed"] = (params.seed + sample) % 2**64
                own = SamplingParams(**values | ({"prompt_logprobs": None} if sample else {}))
                constraint = reply.constraint()
                if constraint and params.use_beam_search:
                    raise InvalidRequest("use_beam_search", "cannot be combined with a grammar, as for a forced tool")
                results.append(
                    EngineRequest(
                        prompt=ids,
                        params=own,
                        priority=request.priority,
                        timeout=request.timeout,
                        cache_salt=request.cache_salt,
                        constraint=AllowedTokens(allowed, constraint) if allowed else constraint,
                        reply=reply,
                        media=media,
                        batch_media=self.processor.batch_media,
                        text=text if ids is prompt.token_ids else None,
                        choice=len(results),
                        samples=params.n,
                    )
                )
        return results

    def detokenize(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        tokenizer = self.processor.need_tokenizer("token_ids")
        size = max(self.checkpoint.vocab_size, tokenizer.size)
        for token in token_ids:
            if not 0 <= token < size:
                raise InvalidRequest("token_ids", f"{token} is outside the vocabulary of {size}")
        return tokenizer.decode(token_ids, skip_special_tokens)

    def _room(self, params: SamplingParams) -> TokenRoom:
        context, keep = self.checkpoint.max_model_len, params.truncate_prompt_tokens
        if (keep is not None and keep <= context) or self.config.truncation == "cut_start":
            return TokenRoom(context, "left")
        if self.config.truncation == "cut_end":  # which takes the start of whatever the request keeps
            if keep is None:
                return TokenRoom(context, "right")
            return TokenRoom(keep, "left") if keep <= self._most_tokens else TokenRoom(self._most_tokens, None)
        return TokenRoom(context, None)

    def _needed_part(self, text: str, field: str, room: TokenRoom, has_media: bool) -> str:
        tokenizer = self.processor.need_tokenizer(field)
        check_unicode(text, field)
        part = excerpt(tokenizer, text, room.tokens, room.side or "right")
        if part is not None and (room.side is None or has_media):
            raise self._too_long(field, room.tokens, f"{len(text)} characters cannot fit in")
        return text if part is None else part

    def _too_long(self, field: str, limit: int, how: str = "has more than") -> InvalidRequest:
        context = self.checkpoint.max_model_len
        setting = "max_model_len" if limit <= context else "max_tokenize_tokens"
        return context_overflow(field, context, f"{how} the {limit} tokens of {setting}")

    def _with_defaults(self, given: SamplingParams) -> SamplingParams:
        limit = self.config.max_new_tokens
        return given.with_defaults(self.defaults | {"max_tokens": limit and max(limit, given.min_tokens)})

    def _truncated(self, prompt: Prompt, params: SamplingParams) -> list[int]:
        keep = params.truncate_prompt_tokens
        if keep == -1:
            context = self.checkpoint.max_model_len
            keep = min(context - (params.max_tokens or 1), self.config.max_input_len or context)
        if keep is None or keep >= len(prompt.token_ids):
            return prompt.token_ids
        if keep < 1 or prompt.media:
            raise InvalidRequest("truncate_prompt_tokens", "cannot cut an image, or the whole prompt")
        return prompt.token_ids[-keep:]


def check_unicode(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(field, "has a lone surrogate, so it is not valid Unicode") from None


def sampling_defaults(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """What unset sampling values fall back to: the server's flags, its overrides, then generation_config.json."""
    path = checkpoint.path if config.generation_config == "auto" else Path(config.generation_config).expanduser()
    path /= "generation_config.json"
    known = {"auto": checkpoint.generation, "vllm": {}}
    file = known[config.generation_config] if config.generation_config in known else read_json(path)
    if unapplied := file.get(UNAPPLIED_KEY):
        raise LoadError(
            f"{config.model}: its header asks for general.sampling.{unapplied[0]}, which Halimede lacks; "
            "give --generation-config vllm to serve it without the header's sampling settings"
        )
    defaults = {name: file[name] for name in _CHECKPOINT_DEFAULTS if file.get(name) is not None}
    overrides = config.override_generation_config or {}
    defaults |= {name: overrides[name] for name in SAMPLING_DEFAULTS if overrides.get(name) is not None}
    defaults |= {name: getattr(config, name) for name in _FLAG_DEFAULTS if getattr(config, name) is not None}
    try:
        return SamplingParams(**defaults).model_dump(exclude_unset=True)
    except InvalidRequest as error:
        raise LoadError(f"{path}: {error.field}: {error.message}") from None
