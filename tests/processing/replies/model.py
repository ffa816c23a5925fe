"""The real input and output processors, with a test in the place of the model."""

import json

import numpy as np
import tokenizers

from halimede.config.checkpoint import open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.processing.input_processor import InputProcessor
from halimede.processing.output_processor import OutputProcessor
from halimede.protocol import schema, validation
from halimede.protocol.request import EngineOutput, FinishReason
from tests.checkpoints import edit_json
from tests.llm.scripted import END, write_folder

USER = {"role": "user", "content": "hi"}


def tool(name, properties=None, strict=False, **more):
    parameters = {"type": "object", "properties": properties or {}} | more
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters} | ({"strict": True} if strict else {}),
    }


def write_model(folder, template=None, markers=(), special=True, **tokenizer_settings):
    folder.mkdir(exist_ok=True)
    write_folder(folder, vocab_size=1024, max_position_embeddings=8192)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (backend.add_special_tokens if special else backend.add_tokens)(list(markers))
    backend.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json", **tokenizer_settings | ({"chat_template": template} if template else {})
    )
    return folder


class Model:
    def __init__(self, folder, **settings):
        config = EngineConfig(model=str(folder), **settings)
        self.inputs = InputProcessor(config, open_checkpoint(config))
        self.encode = lambda text: self.inputs.tokenizer.encode(text, False)

    def request(self, **fields):
        return validation.validate(schema.GenerateRequest, {"messages": [USER], "stream": True} | fields)

    def prompt(self, messages, **fields):
        return self.inputs.prompts(self.request(messages=messages, **fields))[0][0]

    def read(self, reply, cut_off=False, **fields):
        """The reply as a client gathers it. It is a text or tokens."""
        request = self.request(**fields)
        outputs = OutputProcessor(self.inputs, request, self.inputs.process(request))
        tokens = self.encode(reply) if isinstance(reply, str) else reply
        last = (
            EngineOutput([], finish=FinishReason.OUTPUT_LIMIT)
            if cut_off
            else EngineOutput([END], finish=FinishReason.STOP)
        )
        got = {"reasoning": "", "text": "", "calls": []}
        for output in [*(EngineOutput([token]) for token in tokens), last]:
            outputs.add(0, output)
            if response := outputs.take():
                (delta,), self.usage = response["choices"], response["usage"]
                gather(got, delta.get("reasoning", ""), delta["text"], delta.get("tool_calls", ()))
                got["finish"] = delta.get("finish_reason")
        if got["finish"] == "tool_calls":
            got["calls"] = [(name, json.loads(arguments)) for name, arguments in got["calls"]]
        return got

    def constraint(self, **fields):
        return self.inputs.process(self.request(**fields))[0].constraint

    def allows(self, text, **fields):
        constraint = self.constraint(**fields)
        for token in [*self.encode(text), END]:
            if not constraint.mask()[token // 8] >> token % 8 & 1:
                return False
            if token != END:
                constraint.advance(token)
        return True

    def wander(self, rng, limit=3000, **fields):
        return wander(self.constraint(**fields), self.inputs.tokenizer, rng, limit)


def wander(constraint, tokenizer, rng, limit):
    """The tokens of a walk that leans to what closes things, or None if it has not ended within `limit`."""
    closers = [*tokenizer.encode('"', False), *(tokenizer.encode(each, False)[0] for each in "}]),:")]
    closers += [END, *(token for token in tokenizer.added_tokens if token > END)]
    endings = (
        "</parameter>",
        "</｜DSML｜parameter>",
        "</arg_value>",
        '<|"|>',
        "</think>",
        "[/THINK]",
        "<|end|>",
        "<channel|>",
    )
    phrases, tokens, wanted = [tokenizer.encode(each, False) for each in endings], [], []
    while len(tokens) < limit:
        mask = np.unpackbits(np.frombuffer(constraint.mask(), np.uint8), bitorder="little")[: tokenizer.size]
        wanted = wanted or (list(rng.choice(phrases)) if rng.random() < 0.3 else [])
        easy = [token for token in closers if mask[token]]
        if wanted and mask[wanted[0]]:
            token = wanted.pop(0)
        else:
            token, wanted = int(rng.choice(easy if easy and rng.random() < 0.4 else np.flatnonzero(mask))), []
        if token == END:
            return tokens
        constraint.advance(token)
        tokens.append(token)
    return None


def gather(got, reasoning, text, deltas):
    got["reasoning"] += reasoning
    got["text"] += text
    for delta in deltas:
        if "name" in delta:
            assert delta["index"] == len(got["calls"]) and delta["id"]
            got["calls"].append([delta["name"], ""])
        got["calls"][delta["index"]][1] += delta["arguments"]
