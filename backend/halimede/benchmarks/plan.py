"""What is compared with what, on which workload, and the target. docs/benchmarks.md has the method."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

Speed = Literal["rate", "first_token", "decode", "quote", "chat", "reading", "bandwidth", "start", "step"]
Kind = Speed | Literal["perplexity", "size", "memory", "allowance", "load_peak", "load_allowance"]


@dataclass(frozen=True)
class Workload:
    kind: Kind
    streams: int = 1
    input_len: int = 0
    output_len: int = 0
    requests: int = 0  # where there are more than streams
    sampled: bool = False  # with top-p and penalties, not greedy
    penalised: bool = False  # greedy, with a repetition penalty
    temperature: float = 0  # of chat
    no_kernel_cache: bool = False

    @property
    def unit(self) -> str:
        units = {"first_token": "s", "start": "s", "perplexity": "", "reading": "GB/s", "bandwidth": "GB/s"}
        units |= dict.fromkeys(("size", "memory", "allowance", "load_peak", "load_allowance"), "MB")
        units |= {"step": "ms"}
        return units.get(self.kind, "token/s")


@dataclass(frozen=True)
class Contender:
    label: str
    kind: Literal["triton", "gateway", "in_process", "llama.cpp", "openvino", "transformers"]
    large: bool = False  # runs the second, larger model
    hybrid: bool = False  # runs a model with recurrent layers
    int8: bool = False
    int4: bool = False
    gguf: str = ""  # the type of the GGUF file that it serves, if that is of the third model
    int8_cache: bool = False
    speculative: bool = False
    largest: bool = False  # runs the third model at 16 bits
    draft: Literal["", "small", "small-int8", "self", "random"] = ""  # small is the first model
    ranks: int = 1
    products: Literal["", "float32", "bfloat16"] = ""  # unless they are the default

    @property
    def model(self) -> Literal["model", "large_model", "quantized_model", "hybrid_model"]:
        """The flag that names its model."""
        if self.hybrid:
            return "hybrid_model"
        if self.gguf or self.int4 or self.largest:
            return "quantized_model"
        return "large_model" if self.large else "model"


Side = tuple[Contender, Workload]


@dataclass(frozen=True)
class Comparison:
    name: str
    title: str
    ours: Side
    theirs: Side | None  # None holds our own value against the target
    rule: Literal[">=", ">", "<="]
    target: float
    pairs: int = 5
    noisy: bool = True  # so a close result gets twice the pairs

    @property
    def sides(self) -> list[Side]:
        return [self.ours, self.theirs] if self.theirs else [self.ours]

    @property
    def model(self) -> Literal["model", "large_model", "quantized_model", "hybrid_model", "tiny_model"]:
        contender, workload = self.ours
        return "tiny_model" if workload.kind == "step" else contender.model

    @property
    def has_peer(self) -> bool:
        return self.theirs is not None and self.theirs[0].kind in ("llama.cpp", "openvino", "transformers")


OURS = Contender("Halimede", "triton")
INT8 = Contender("Halimede int8", "triton", int8=True)
INT8_CACHE = Contender("Halimede int8, int8 cache", "triton", int8=True, int8_cache=True)
SPECULATIVE = Contender("n-gram drafts", "triton", speculative=True)
GATEWAY = Contender("Halimede's gateway", "gateway")
IN_PROCESS = Contender("Halimede in process", "in_process")
LLAMA_CPP = Contender("llama.cpp F16", "llama.cpp")
OPENVINO = Contender("OpenVINO Q8_0", "openvino", int8=True)
TRANSFORMERS = Contender("transformers float32", "transformers")

MAIN = {
    "1": Workload("rate", 1, 64, 128),
    "8": Workload("rate", 8, 64, 128),
    "32": Workload("rate", 32, 64, 128),
    "prompt": Workload("first_token", 1, 1024, 1),
}
HALF = Workload("rate", 32, 32, 64)
QUARTER = Workload("rate", 32, 16, 32, requests=64)
PERPLEXITY = Workload("perplexity", requests=48)


def _title(workload: Workload) -> str:
    if workload.kind == "first_token":
        return f"First token of {workload.input_len:,}"
    return f"{workload.streams} stream{'s' * (workload.streams > 1)}, {workload.input_len} → {workload.output_len}"


def _versus(
    name: str, ours: Contender, theirs: Contender, workload: Workload, target: float, title: str = ""
) -> Comparison:
    rule: Literal[">=", ">"] = ">" if target == 1 and theirs is not OURS else ">="  # a peer has to be beaten
    return Comparison(name, title or _title(workload), (ours, workload), (theirs, workload), rule, target)


def _has(flag: str) -> bool:
    return sys.platform == "linux" and flag in Path("/proc/cpuinfo").read_text().split()


def _matrix_unit() -> list[Comparison]:
    """The largest model in bfloat16. A host without a matrix unit has only the row for one stream."""
    ours, one = Contender("Halimede 16-bit", "triton", largest=True), Workload("rate", 1, 16, 32)
    plan = [_versus("bfloat16-llama", ours, replace(LLAMA_CPP, largest=True), one, 1.5)]
    if not (_has("amx_bf16") or (_has("avx512_bf16") and _has("sse4a"))):
        return plan
    exact = replace(ours, label="float32 products", products="float32")
    peers = {"transformers": Contender("transformers bfloat16", "transformers", largest=True, products="bfloat16")}
    if _has("amx_bf16"):
        peers["openvino"] = Contender("OpenVINO 16-bit", "openvino", largest=True)
    loads = {"32": Workload("rate", 32, 16, 24)} | {str(n): Workload("first_token", 1, n, 1) for n in (256, 1024)}
    for name, peer in peers.items():
        plan += [_versus(f"bfloat16-{name}-{key}", ours, peer, workload, 1.3) for key, workload in loads.items()]
    for key, workload in ({"1": one} | loads).items():
        plan.append(replace(_versus(f"bfloat16-float32-{key}", ours, exact, workload, 1), rule=">="))
    sides = (ours, replace(PERPLEXITY, requests=16)), (exact, replace(PERPLEXITY, requests=16))
    return [*plan, Comparison("bfloat16-perplexity", "Perplexity on GSM8K", *sides, "<=", 1.003, 1, noisy=False)]


def _four_bits() -> list[Comparison]:
    """The third and largest model, on the same file as llama.cpp."""
    one, wide = Workload("rate", 1, 16, 48), _has("avx512f") or not _has("avx2")
    loads = {
        "1": (one, 1.5),
        "8": (Workload("rate", 8, 16, 24), 3 if wide else 2),
        "prompt": (Workload("first_token", 1, 256, 1), 2.5 if wide else 1.7),
    }
    plan = []
    for kind in ("q4_0", "q4_k_m"):
        ours = Contender(f"Halimede {kind.upper()}", "triton", gguf=kind)
        theirs = Contender(f"llama.cpp {kind.upper()}", "llama.cpp", gguf=kind)
        for key, (workload, target) in loads.items():
            on_tiles = kind == "q4_k_m" and key != "1" and _has("amx_int8")
            plan.append(_versus(f"{kind}-{key}", ours, theirs, workload, 3.5 if on_tiles else target))
        sides = (
            (ours, replace(one, kind="reading")),
            (replace(OURS, label="the memory's bandwidth"), Workload("bandwidth")),
        )
        plan.append(Comparison(f"{kind}-bandwidth", "Weights read while decoding", *sides, ">=", 0.85))

    for kind in ("q3_k_m", "iq4_xs"):
        few = Contender(f"Halimede {kind.upper()}", "triton", gguf=kind)
        theirs = Contender(f"llama.cpp {kind.upper()}", "llama.cpp", gguf=kind)
        plan += [_versus(f"{kind}-{key}", few, theirs, loads[key][0], 1) for key in ("1", "8")]

    eight = Contender("Halimede Q8_0", "triton", gguf="q8_0")
    plan.append(_versus("q8_0-1", eight, replace(eight, label="llama.cpp Q8_0", kind="llama.cpp"), one, 1.5))

    int4, allowed = Contender("Halimede int4", "triton", int4=True), replace(ours, label="its allowance")
    for title, workload in (("Size", Workload("size")), ("Perplexity", replace(PERPLEXITY, requests=16))):
        sides = (int4, workload), (ours, workload)
        plan.append(Comparison(f"int4-{title.lower()}", title, *sides, "<=", 1, 1, noisy=False))
    sides = (ours, Workload("memory", 8, 16, 24)), (allowed, Workload("allowance", 8, 16, 24))
    plan.append(Comparison("memory-4bit", "Resident memory, 8 streams", *sides, "<=", 1, 1, noisy=False))
    sides = (ours, Workload("load_peak")), (allowed, Workload("load_allowance"))
    plan.append(Comparison("memory-load", "Peak memory of a first load", *sides, "<=", 1, 1, noisy=False))
    sides = (ours, Workload("start")), (OURS, Workload("start"))
    return [*plan, Comparison("start-large", "Warm start, against the smallest model's", *sides, ">=", 1 / 1.5, 3)]


def _drafts() -> list[Comparison]:
    """The largest model with and without a draft. Every text must equal that of the run without."""
    chat, plain = Workload("chat", output_len=128), Contender("Halimede 16-bit", "triton", largest=True)
    small = replace(plain, label="the 135M as draft", draft="small")
    packed = Contender("Halimede Q4_K_M", "triton", gguf="q4_k_m")
    packed_small = replace(packed, label="Q4_K_M with the 135M as draft", draft="small-int8")
    peer = replace(packed_small, label="llama.cpp with the same pair", kind="llama.cpp")
    plan = [
        _versus("draft-greedy", small, plain, chat, 1.7, "Chat"),
        _versus("draft-sampled", small, plain, replace(chat, temperature=0.7), 1.4, "Chat at temperature 0.7"),
        _versus("draft-self", replace(plain, label="its int4 copy as draft", draft="self"), plain, chat, 1.3, "Chat"),
        _versus("draft-4bit", packed_small, packed, chat, 1.3, "Chat"),
        _versus("draft-llama", packed_small, peer, chat, 1, "Chat"),
        _versus("draft-random", replace(plain, label="a random draft", draft="random"), plain, chat, 0.95, "Chat"),
    ]
    plan = [replace(each, pairs=10, noisy=False) for each in plan]  # a pair for each question
    for streams, tokens in ((8, 64), (32, 48)):
        crowd = Workload("chat", streams, output_len=tokens)
        plan.append(_versus(f"draft-{streams}", small, plain, crowd, 0.95, f"Chat, {streams} streams"))
    return plan


def _host() -> list[Comparison]:
    """What lies around the model. The targets of the first two are in milliseconds."""
    one, two = Contender("Halimede", "in_process"), Contender("Halimede TP=2", "in_process", ranks=2)
    crowd, title = Workload("step", 256, 8, 120, penalised=True), "A step of 256 penalised streams"
    long, short = (Workload("step", 8, 8, 6, requests) for requests in (4000, 200))
    return [
        Comparison("host-step", title, (one, crowd), None, "<=", 3),
        Comparison("host-ranks", title, (two, crowd), None, "<=", 4),
        Comparison("host-queue", "A step with 4,000 waiting against 200", (one, long), (one, short), ">=", 0.91),
    ]


def _comparisons() -> list[Comparison]:
    plan = _four_bits() + _matrix_unit()
    plan += [_versus(f"llama-{key}", OURS, LLAMA_CPP, workload, 1.5) for key, workload in MAIN.items()]
    for streams in (1, 8):
        workload = Workload("rate", streams, 16, 32)
        ours, theirs = replace(OURS, large=True), replace(LLAMA_CPP, large=True)
        plan.append(_versus(f"large-{streams}", ours, theirs, workload, 1))
    for streams, tokens in ((1, 48), (8, 32)):
        workload, ours = Workload("rate", streams, 16, tokens), replace(OURS, hybrid=True)
        for name, peer, target in (("llama", LLAMA_CPP, 1.0), ("transformers", TRANSFORMERS, 3.0)):
            plan.append(_versus(f"hybrid-{name}-{streams}", ours, replace(peer, hybrid=True), workload, target))
    plan.append(_versus("context", OURS, LLAMA_CPP, Workload("decode", 1, 4096, 48), 1, "Decoding at context 4,096"))

    plan += [_versus(f"int8-{key}", INT8, OURS, workload, 1.3 if key == "1" else 1) for key, workload in MAIN.items()]
    plan += [_versus(f"openvino-{key}", INT8, OPENVINO, workload, 1) for key, workload in MAIN.items()]
    for name, ours, limit in (("weights", INT8, 1.01), ("cache", INT8_CACHE, 1.02)):
        sides = (ours, PERPLEXITY), (OURS, PERPLEXITY)
        plan.append(Comparison(f"perplexity-{name}", "Perplexity on GSM8K", *sides, "<=", limit, 1, noisy=False))

    crowd, sampled = replace(QUARTER, streams=200, requests=200), replace(HALF, sampled=True)
    plan += [
        _versus("triton-1", OURS, IN_PROCESS, MAIN["1"], 0.85),
        _versus("triton-32", OURS, IN_PROCESS, HALF, 0.85),
        _versus("gateway", GATEWAY, OURS, HALF, 0.9),
        Comparison("sampling", "Sampling against greedy, 32 streams", (OURS, sampled), (OURS, HALF), ">=", 0.9),
        Comparison("crowd", "200 streams against 32", (OURS, crowd), (OURS, QUARTER), ">=", 1),
        _versus("speculation-quote", SPECULATIVE, OURS, Workload("quote", output_len=128), 1.5, "Quoting the prompt"),
        _versus("speculation-chat", SPECULATIVE, OURS, Workload("chat", output_len=128), 0.95, "Ordinary chat"),
    ]
    for key, target in (("1", 4), ("32", 1.7)):
        plan.append(replace(_versus(f"transformers-{key}", OURS, TRANSFORMERS, MAIN[key], target), pairs=3))

    for name, ours in (("16bit", OURS), ("int8", INT8)):
        sides = (
            (ours, replace(HALF, kind="memory")),
            (replace(ours, label="its allowance"), replace(HALF, kind="allowance")),
        )
        plan.append(Comparison(f"memory-{name}", "Resident memory, 32 streams", *sides, "<=", 1, 1, noisy=False))
    first = Workload("start", no_kernel_cache=True)
    plan.append(Comparison("start-warm", "Warm start", (OURS, Workload("start")), None, "<=", 15))
    plan.append(Comparison("start-first", "Very first start", (OURS, first), None, "<=", 90, pairs=1))
    return plan + _drafts() + _host()


COMPARISONS = _comparisons()
