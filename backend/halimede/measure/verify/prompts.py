"""The prompts: the user's own, or the built-in ones, which are model-written."""

import random
from pathlib import Path

from halimede.config.text import ENCODING_FLAG, read_text, reading
from halimede.measure.datasets import parse_rows, pick

_ENGLISH = [
    "Explain in plain words why the sky is blue by day and red at sunset.",
    "A baker makes 14 trays of 24 rolls and sells 297 rolls. How many are left? Work it out step by step.",
    'Finish this Python function:\n\ndef median(values):\n    """The middle value of a list of numbers."""\n',
    "Write an HTML page with a heading, a list of three fruits and a button. Begin with <!DOCTYPE html>.",
    'Turn this into JSON with the keys "name", "city" and "age": Mira is 34 and lives in Zürich 🙂',
    "Summarize the following. The lighthouse on the northern cape was built in 1871, after three ships were lost in a "
    "single winter. Its first keeper carried oil up 142 steps every evening, and kept a log of the weather, the birds "
    "and the passing boats. Electricity came in 1934, and the last keeper left in 1989. Scientists now use the logs, "
    "which cover more than a century without a gap, to study how storms and migrations have changed.",
]
_CHINESE = [
    "请用简单的话解释，为什么一年有四个季节。",
    "一列火车每小时行驶120千米，2.5小时能行驶多少千米？请写出计算过程。",
    "把这句话翻译成英文：今天下午我们去图书馆，然后一起吃晚饭。",
    "请概括下面这段话。村口的石桥建于两百年前，是山里人赶集的必经之路。后来修了公路，过桥的人越来越少。去年村民把它修好，如今常有游客来拍照。",
]


def built_in(lang: str | None) -> list[str]:
    """Of one language, or of both. Each has a long prompt, since some faults show only far into a context."""
    english = _ledger("Locker {} holds {}. ", ["a red scarf", "two keys", "an old map", "a violin", "green tea"], 48)
    chinese = _ledger("{}号柜里有{}。", ["围巾", "钥匙", "地图", "茶叶", "雨伞"], 20)
    prompts = {
        "en": [*_ENGLISH, f"{english}\nWhat does locker 103 hold?"],
        "zh": [*_CHINESE, f"{chinese}\n103号柜里有什么？"],
    }
    return prompts[lang] if lang else [prompt for each in prompts.values() for prompt in each]


def read_prompts(path: Path, encoding: str | None = None) -> list[str]:
    """The lines of a .txt file, or each record's `prompt`, else its `question`."""
    with reading(path):
        text = read_text(path, encoding, ENCODING_FLAG)
        if path.suffix.lower() == ".txt":
            prompts = [line for line in text.split("\n") if line.strip()]
        else:
            field = "prompt" if _names(path, text, "prompt") or not _names(path, text, "question") else "question"
            prompts = [pick(row, [field])[field] for row in parse_rows(path, text, [field])]
        if not prompts:
            raise ValueError("holds no prompts")
    return prompts


def _names(path: Path, text: str, field: str) -> bool:
    """Whether the first record has this field."""
    try:
        _, pairs = next(parse_rows(path, text, [field]))
    except (ValueError, StopIteration):
        return False
    return any(name.strip().lower() == field for name, _ in pairs)


def _ledger(sentence: str, things: list[str], count: int) -> str:
    draw = random.Random(0).random  # the one method whose values Python promises to keep
    return "".join(sentence.format(101 + index, things[int(draw() * len(things))]) for index in range(count))
