"""Bounds what a server has to hold and encode for one reply."""

from halimede.protocol import schema
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.request import EngineRequest

MAX_LOGPROBS = 1_600_000  # entries: a token and each of its alternatives
MAX_TOKENS = 16_000_000  # generated and echoed


def bound_reply(request: schema.GenerateRequest, choices: list[EngineRequest], context: int, cap: int | None) -> None:
    """Refuses a request that asks for too much. One that sets no max_tokens gets the most that fit.

    A stream's output is sent in pieces, so only its prompts count. `cap` is the server's limit on any output.
    """
    params, lengths = choices[0].params, [min(len(choice.prompt), context) for choice in choices]
    scored = 0 if params.prompt_logprobs is None else (params.prompt_logprobs + 1) * sum(lengths)
    echoed = sum(lengths) * request.return_prompt
    per_token = 0 if params.logprobs is None else params.logprobs + 1
    for field, size, limit, each, what in (
        ("logprobs" if not scored else "prompt_logprobs", scored, MAX_LOGPROBS, per_token, "logprobs"),
        ("n", echoed, MAX_TOKENS, 1, "tokens"),
    ):
        each *= not request.stream
        most = min(context if params.max_tokens is None else params.max_tokens, cap or context)
        total = size + each * sum(min(most, context - length) for length in lengths)
        if total <= limit:
            continue
        if request.sampling.max_tokens is not None or size + each * len(choices) * max(params.min_tokens, 1) > limit:
            advice = "ask for fewer choices, tokens or alternatives" + ", or stream" * (size <= limit)
            raise InvalidRequest(field, f"the reply could hold {total} {what}, and the limit is {limit}; {advice}")
        fitting = (limit - size) // (each * len(choices))
        for choice in choices:
            choice.params.max_tokens = fitting
