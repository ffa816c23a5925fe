"""How each byte-level vocabulary cuts text into words before it merges, under llama.cpp's names for them."""

from tokenizers import Regex, pre_tokenizers

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT, _DIGITS, _SYMBOLS = r"\p{N}", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^" + "\u10d0-\u10ff]]+"  # Georgian had no case when it was trained
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "", but: str = "", after_symbols: str = r"[\r\n/]*") -> str:
    upper, lower = f"[{_UPPER}{but}]", f"[{_LOWER}{but}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return f"{words}|{digits}|{_SYMBOLS}{after_symbols}|{_SPACES}"


_GROUPS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("gpt-2", "phi-2", "olmo", "mpt", "jais", "modern-bert", "roberta-bpe", "mellum", "granite-docling"): (_GPT2,),
    ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"): (_DIGIT, _GPT2),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "pixtral", "lfm2"): (_by_letters(_DIGITS),),
    ("smaug-bpe", "dbrx", "glm4", "glm5", "chatglm-bpe"): (_by_letters(_DIGITS),),
    ("qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "megrez", "solar-open", "grok-2"): (_by_letters(_DIGIT),),
    ("qwen35",): (_by_letters(_DIGIT, r"\p{L}\p{M}"),),
    ("tekken",): (_by_case(_DIGIT),),
    ("gpt-4o", "llama4", "minimax-m2", "granite-embed-multi-97m"): (_by_case(_DIGITS, _CONTRACTIONS + "?"),),
    ("kimi-k2",): (r"\p{Han}+|" + _by_case(_DIGITS, _CONTRACTIONS + "?", r"&&[^\p{Han}]", r"[\r\n]*"),),
    ("deepseek-v3", "hunyuan-dense"): (_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3),
    ("deepseek-coder",): (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT),
    ("deepseek-llm",): (
        *(r"[\r\n]", _CASED_LETTERS, "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
        *(r"\s+\z", _CJK, r"\p{N}+"),
    ),
    ("falcon",): (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"),
    ("bloom", "poro-chat", "gpt3-finnish"): (" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",),
}
PATTERNS = {name: patterns for names, patterns in _GROUPS.items() for name in names}
"""Each pattern cuts the pieces that the one before it left."""


def byte_level_words(name: str) -> pre_tokenizers.PreTokenizer:
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
