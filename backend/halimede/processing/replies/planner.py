"""Decides, for one model and then for each request, how the reply is read and what holds it to its shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from loguru import logger

from halimede.processing import schemas
from halimede.processing.chat.messages import read_messages
from halimede.processing.chat.traits import Traits, nine_characters, reasoning_format
from halimede.processing.grammar import Grammars
from halimede.processing.lark import Lark, check_schemas
from halimede.processing.processor import Processor, Prompt
from halimede.processing.replies.constraint import ThinkingBudget, after_reasoning, calls_rule
from halimede.processing.replies.formats import THINK, check_parser_names
from halimede.processing.replies.parser import FormatParser, ReplyParser, Thinking
from halimede.processing.replies.response_template import ResponseTemplate, TemplateParser, chosen_source
from halimede.processing.tools import Function, Offer, read_offer
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import SamplingParams
from halimede.protocol.request import Constraint
from halimede.protocol.schema import GenerateRequest


@dataclass(frozen=True)
class ReplyPlan:
    """The plan for one prompt's replies. Each sample makes its own constraint and parser."""

    constraint: Callable[[], Constraint | None]
    parser: Callable[[], ReplyParser] | None = None
    markers: frozenset[int] = frozenset()  # special tokens that the parser must see
    single: bool = False  # the reply ends with its first call


class ReplyPlanner:
    def __init__(self, processor: Processor, end_tokens: frozenset[int]) -> None:
        config, tokenizer, template = processor.config, processor.tokenizer, processor.chat_template
        check_parser_names(config)
        self._processor, self._vocab_size = processor, processor.checkpoint.vocab_size
        self._grammars = Grammars(tokenizer, self._vocab_size, sorted(end_tokens)) if tokenizer else None

        known = reasoning_format(template.source + template.tool_source if template else "", config)
        self._reasoning = known or THINK  # even a model that was not taught to think is read so, if it starts to
        self._thinks = bool(known or (tokenizer and tokenizer.token_id(THINK.opening) is not None))
        self._always_split = config.reasoning_parser != "auto" or bool(self._reasoning.answer)

        source = chosen_source(config, tokenizer.settings if tokenizer else {})
        self._template = ResponseTemplate(source) if source else None
        if template:
            self._announce("tool" in template.tool_source, config.tool_call_parser)

    def _announce(self, names_tools: bool, flag: str) -> None:
        """A template that does not name tools needs no rendering here, which would take a second of the start."""
        if self._template and self._template.has_calls:
            logger.info("Tool calls are read by the checkpoint's response_template")
        elif flag != "auto" or (names_tools and self._traits.family):
            logger.info("Tool calls are read as {}", self._traits.family if flag == "auto" else flag)
        elif names_tools and (self._traits.shows_tools or self._traits.shows_calls):
            logger.warning(
                "The chat template's format of tool calls is unknown, so calls in it will come back as text. "
                "Name one with --tool-call-parser; until then, tool_choice and strict tools force Hermes' format"
            )
        else:
            logger.info("The chat template has no format of tool calls, so tools are described in Hermes' format")

    @property
    def _traits(self) -> Traits:
        assert self._processor.chat_template
        return self._processor.chat_template.traits

    @cached_property
    def _markers(self) -> frozenset[int]:
        tokenizer = self._processor.need_tokenizer("messages")
        text = repr((self._traits.variants, self._reasoning, self._template and self._template.markers))
        return frozenset(token for token in tokenizer.special_ids if tokenizer.piece(token) in text)

    def plan(
        self, request: GenerateRequest, params: SamplingParams, prompts: list[tuple[str | None, Prompt]]
    ) -> list[ReplyPlan]:
        """One for each prompt. They differ only by where they leave the reasoning."""
        split = request.messages is not None and bool(self._always_split or request.tools or request.asks_for_reasoning)
        matters = split or params.thinking_token_budget is not None
        states = [self._thinking(request, text, p.token_ids) if matters else Thinking.CLOSED for text, p in prompts]
        plans = {state: self._plan(request, params, state, split, prompts[0][0] or "") for state in set(states)}
        return [plans[state] for state in states]

    def _plan(
        self, request: GenerateRequest, params: SamplingParams, thinking: Thinking, split: bool, text: str
    ) -> ReplyPlan:
        offer, budget = read_offer(request), params.thinking_token_budget
        if offer.forced and params.structured_outputs:
            raise InvalidRequest("tool_choice", "cannot force a call when the output has a format of its own")
        if not params.detokenize and (offer.functions or request.asks_for_reasoning):
            raise InvalidRequest("detokenize", "must be true with tools or reasoning")
        if request.thinking is False and self._thinks:  # this holds even if the template has no switch
            budget = 0

        constraint: Callable[[], Constraint | None] = lambda: None  # noqa: E731
        if offer.forced or params.structured_outputs or any(each.strict for each in offer.functions.values()):
            constraint, offer = self._grammar(offer, params, thinking if self._thinks else Thinking.CLOSED)
        if budget is not None and thinking is not Thinking.CLOSED:
            constraint = partial(self._budget, budget, thinking, bool(offer.functions), constraint)
        if not split or not params.detokenize:
            return ReplyPlan(constraint)

        traits, functions = self._traits, offer.functions
        short_ids = traits.call_id is nine_characters or traits.family == "mistral"
        enforced = any(each.enforced for each in functions.values())
        variants = traits.variants[: 1 if enforced else None]
        parser: Callable[[], ReplyParser] = partial(
            FormatParser, variants, functions, self._reasoning, thinking, short_ids
        )
        if self._template and not enforced and (self._template.has_calls or not functions):
            parser = partial(TemplateParser, self._template, functions, text, short_ids, offer.several)
        return ReplyPlan(constraint, parser, self._markers, not offer.several or variants[0].single)

    def _thinking(self, request: GenerateRequest, text: str | None, ids: Sequence[int]) -> Thinking:
        """Only the end of the prompt counts, since a user may write the markers too."""
        style = self._reasoning
        end = (self._processor.need_tokenizer("prompt").decode(ids[-32:]) if text is None else text).rstrip()
        if request.messages and request.continue_final_message:
            content = read_messages(request.messages[-1:], takes_images=True, takes_videos=True)[0][0]["content"]
            begun = "\n".join(part.get("text", "") for part in content).strip()
            opened = begun.startswith(style.opening) or end.removesuffix(begun).rstrip().endswith(style.opening)
            if begun:
                return Thinking.OPEN if opened and style.closing not in begun else Thinking.CLOSED
        if end.endswith(style.opening):
            return Thinking.OPEN
        return Thinking.CLOSED if end.endswith(style.closing) else Thinking.MAY_OPEN

    def _budget(
        self, tokens: int, thinking: Thinking, may_call: bool, grammar: Callable[[], Constraint | None]
    ) -> Constraint:
        style, tokenizer = self._reasoning, self._processor.need_tokenizer("thinking_token_budget")
        ending = style.closing + style.resume + ("" if may_call else style.answer)
        return ThinkingBudget(tokens, style, thinking, ending, tokenizer, self._vocab_size, grammar())

    def _grammar(
        self, offer: Offer, params: SamplingParams, thinking: Thinking
    ) -> tuple[Callable[[], Constraint], Offer]:
        """Also gives the offer with the schemas that are enforced."""
        for name in ("ignore_eos", "min_tokens"):
            if getattr(params, name):
                raise InvalidRequest(name, "cannot be combined with a grammar, which decides where the output ends")
        shape = params.structured_outputs
        field = "structured_outputs" if shape else "tools"
        check_schemas((function.parameters for function in offer.functions.values()), "tools")
        functions = {name: replace(function, enforced=True) for name, function in offer.functions.items()}

        def start(lark: Lark) -> str:
            header = lark.literal(self._reasoning.answer) if thinking is not Thinking.CLOSED else ""
            options = [f"{header} {lark.shape(shape)}"] if shape else []
            if functions:
                free = not (shape or offer.forced)
                framed = free and bool(self._reasoning.answer)
                style = self._traits.variants[0]
                options += [calls_rule(lark, style, functions.values(), offer.several, free and not framed)]
                options += [f"{header} {lark.text()}"] * framed
            return after_reasoning(lark, self._reasoning, thinking, " | ".join(options))

        try:
            constraint = self._compile(start, field)
        except InvalidRequest:
            if not functions:
                raise
            functions = {name: self._within_reach(function) for name, function in functions.items()}
            constraint = self._compile(start, field)
        return constraint, replace(offer, functions=functions)

    def _within_reach(self, function: Function) -> Function:
        """A tool that is not strict is held to as much of its schema as can be enforced."""
        exact = function.parameters
        names = exact.get("properties") if isinstance(exact.get("properties"), dict) else {}
        weaker = [schemas.only_shape(exact), {"type": "object", "properties": dict.fromkeys(names or (), True)}]
        for schema in [exact] if function.strict else [exact, *weaker, {"type": "object"}]:
            try:
                attempt = replace(function, parameters=schema)
                rule = partial(calls_rule, style=self._traits.variants[0], functions=[attempt], several=False)
                self._compile(rule, "tools")
                return attempt
            except InvalidRequest as error:
                cause = error.message
        raise InvalidRequest("tools", f"the schema of {function.name} {cause}")

    def _compile(self, start: Callable[[Lark], str], field: str) -> Callable[[], Constraint]:
        self._processor.need_tokenizer(field)
        assert self._grammars
        return self._grammars.constraint(self._grammars.write(start, field), field).fork
