"""Bounds what a server has to hold and encode for one reply."""

from halimede.llm.pipeline import Job
from halimede.protocol import form
from halimede.protocol.errors import InvalidRequest

MAX_LOGPROBS = 1_600_000  # entries: a token and each of its alternatives
MAX_TOKENS = 16_000_000  # generated and echoed


def bound_reply(call: form.Generate, jobs: list[Job], context: int, cap: int | None) -> None:
    """Refuses a call that asks for too much. One that sets no max_tokens gets the most that fit.

    A stream's output is sent in pieces, so only its prompts count. `cap` is the server's limit on any output.
    """
    params, lengths = jobs[0].params, [min(len(job.request.prompt), context) for job in jobs]
    scored = 0 if params.prompt_logprobs is None else (params.prompt_logprobs + 1) * sum(lengths)
    echoed = sum(lengths) * call.return_prompt
    per_token = 0 if params.logprobs is None else params.logprobs + 1
    for field, size, limit, each, what in (
        ("logprobs" if not scored else "prompt_logprobs", scored, MAX_LOGPROBS, per_token, "logprobs"),
        ("n", echoed, MAX_TOKENS, 1, "tokens"),
    ):
        each *= not call.stream
        most = min(context if params.max_tokens is None else params.max_tokens, cap or context)
        total = size + each * sum(min(most, context - length) for length in lengths)
        if total <= limit:
            continue
        if call.sampling.max_tokens is not None or size + each * len(jobs) * max(params.min_tokens, 1) > limit:
            advice = "ask for fewer choices, tokens or alternatives" + ", or stream" * (size <= limit)
            raise InvalidRequest(field, f"the reply could hold {total} {what}, and the limit is {limit}; {advice}")
        params.max_tokens = (limit - size) // (each * len(jobs))
        for job in jobs:
            job.request.params.max_tokens = params.max_tokens
