"""Checks a request against the model and the limits, so that a bad one fails before it reaches a device."""

import operator
import random
import secrets
from array import array
from collections.abc import Hashable
from dataclasses import replace
from hashlib import sha256

from halimede.config.checkpoint import Checkpoint
from halimede.config.engine import EngineConfig
from halimede.engine.sequence import Sequence
from halimede.protocol.errors import InvalidRequest, context_overflow
from halimede.protocol.params import MAX_BANNED_TOKENS, MAX_LOGPROBS
from halimede.protocol.request import EngineRequest, FinishReason, Media, Outbox
from halimede.protocol.step import SamplingMetadata


def make_sequence(
    seq_id: int, request: EngineRequest, outbox: Outbox, config: EngineConfig, checkpoint: Checkpoint, capacity: int
) -> Sequence:
    """The sequence for a valid request. `capacity` is the number of tokens that the whole KV cache holds."""
    params = request.params.model_copy(deep=bool(request.params.logit_bias or request.params.stop_token_ids))
    _check_options(request, checkpoint.vocab_size, MAX_LOGPROBS if request.beam_step else config.logprobs_limit)
    room = checkpoint.max_model_len - (params.max_tokens != 0)
    if config.max_input_len and not request.beam_step:
        room = min(room, config.max_input_len)
    tokens, media = _fit_prompt(request, room, config.truncation, checkpoint.max_model_len)
    _check_ids("prompt", tokens, checkpoint.vocab_size)

    # The last token of an output is never run, so it needs no room in the cache.
    length, longest = len(tokens), min(checkpoint.max_model_len, capacity + 1)
    if length > capacity:
        raise context_overflow("prompt", longest, f"has {length} tokens, and the whole KV cache holds {capacity}")
    if params.max_tokens is not None:
        asked = min(params.max_tokens, config.output_cap or params.max_tokens)
        if min(length + asked, checkpoint.max_model_len) > longest:
            problem = f"{length} prompt tokens and {asked} new ones are more than the whole KV cache holds ({capacity})"
            raise InvalidRequest("max_tokens", problem)
    else:
        asked = config.output_cap or longest

    ends = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else checkpoint.eos_token_ids)
    if params.min_tokens and len(ends) > MAX_BANNED_TOKENS:
        raise InvalidRequest(
            "min_tokens", f"would rule out {len(ends)} end tokens, and the limit is {MAX_BANNED_TOKENS}"
        )
    seed = _unseeded(config, seq_id) if params.seed is None else params.seed % 2**64
    ticket = seq_id if request.ticket is None else request.ticket
    return Sequence(
        id=seq_id,
        priority=request.priority,
        turn=ticket + request.choice,
        ticket=ticket,
        tenant=request.tenant,
        outbox=outbox,
        tokens=tokens,
        prompt_length=length,
        limit=min(length + asked, longest),
        limit_reason=FinishReason.OUTPUT_LIMIT if length + asked <= longest else FinishReason.SEQUENCE_LIMIT,
        ends=ends,
        sampling=SamplingMetadata(
            params,
            seed,
            length,
            banned=sorted(ends) if params.min_tokens else (),
            second=request.second,
            logprobs_mode="raw_logprobs" if request.beam_step else config.logprobs_mode,
        ),
        constraint=request.constraint,
        media=media,
        batch_media=request.batch_media,
        adapter=request.adapter,
        salt=_salt(request) if config.enable_prefix_caching else (ticket, request.choice // request.samples),
        shares_blocks=config.enable_prefix_caching or request.samples > 1 or request.transfer is not None,
        transfer=request.transfer and replace(request.transfer, key=_transfer_key(request, tokens, media)),
        prompt_scores=None if params.prompt_logprobs is None else [],
    )


def _salt(request: EngineRequest) -> Hashable:
    """What a prompt's blocks depend on or are kept apart by, beside the prompt."""
    return request.cache_salt, request.adapter and request.adapter.digest


def _transfer_key(request: EngineRequest, tokens: list[int], media: tuple[Media, ...]) -> bytes:
    """Only a server that was given the same prompt, salt and adapter comes to the same key."""
    images = [(item.start, item.end, item.digest) for item in media]
    about = request.transfer and request.transfer.id, request.choice, _salt(request), images
    return sha256(ascii(about).encode() + array("i", tokens).tobytes()).digest()


def _unseeded(config: EngineConfig, seq_id: int) -> int:
    return secrets.randbits(64) if config.seed is None else random.Random(f"{config.seed} {seq_id}").getrandbits(64)


def _check_options(request: EngineRequest, vocab_size: int, logprobs_limit: int) -> None:
    params = request.params
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if count is not None and count > logprobs_limit:
            raise InvalidRequest(
                name, f"asks for {count} alternatives, and the limit, max_logprobs, is {logprobs_limit}"
            )
    _check_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    _check_ids("logit_bias", list(params.logit_bias or ()), vocab_size)
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise InvalidRequest("min_tokens", f"{params.min_tokens} is above max_tokens ({params.max_tokens})")
    if not isinstance(request.priority, int):
        raise InvalidRequest("priority", f"must be an integer (got {request.priority!r:.80})")
    if request.timeout is not None and not (isinstance(request.timeout, int | float) and request.timeout > 0):
        raise InvalidRequest("timeout", f"must be a positive number of seconds (got {request.timeout!r:.80})")
    if not isinstance(request.cache_salt, str | None):
        raise InvalidRequest("cache_salt", "must be a string")


def _check_ids(field: str, tokens: list[int], vocab_size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        bad = next(token for token in tokens if not 0 <= token < vocab_size)
        raise InvalidRequest(field, f"token id {bad} is outside the vocabulary (0 to {vocab_size - 1})")


def _fit_prompt(
    request: EngineRequest, limit: int, truncation: str, context: int
) -> tuple[list[int], tuple[Media, ...]]:
    length = len(request.prompt)
    if length == 0:
        raise InvalidRequest("prompt", "is empty")
    if length > limit and truncation == "refuse":
        raise context_overflow("prompt", context, f"has {length} tokens, and the limit is {limit}")
    first = max(0, length - limit) if truncation == "cut_start" else 0
    try:
        tokens = list(map(operator.index, request.prompt[first : first + limit]))
    except TypeError:
        raise InvalidRequest("prompt", "token ids must be integers") from None
    media = tuple(replace(item, start=item.start - first, end=item.end - first) for item in request.media)
    if not all(0 <= item.start < item.end <= len(tokens) for item in media):
        raise InvalidRequest("prompt", f"an image lies outside the {len(tokens)} tokens that are kept of {length}")
    return tokens, media
