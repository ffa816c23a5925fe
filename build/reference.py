"""Writes docs/flags.md and docs/families.md from the code. `make docs` runs it, and a test checks them."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from halimede.cli import COMMANDS, serve
from halimede.config import vllm
from halimede.config.gguf_architectures import ARCHITECTURES
from halimede.config.gguf_projector import PROJECTORS
from halimede.config.vision import VISION_FAMILIES, vision_class
from halimede.models.registry import ENCODER_FAMILIES, FAMILIES, TEXT_HALVES

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = {  # of the engine's settings, by the first of each
    "model": "Model",
    "device": "Device",
    "max_model_len": "Lengths",
    "chat_template": "Text",
    "allowed_media_domains": "Images and video",
    "max_num_seqs": "Scheduling",
    "speculative_config": "Speculation",
    "enable_lora": "Adapters",
    "block_size": "The KV cache",
    "tensor_parallel_size": "Ranks and machines",
    "enable_rollout_api": "Rollouts",
    "rank_timeout": "Timeouts and logs",
}
HEAD = """# Flags

This page is generated from the code by `make docs`. [Configuration](configuration.md) explains where to give a setting.
In `model.json` and `LLM`, an engine flag has underscores: `--max-model-len` is `max_model_len`.
"""


FAMILIES_HEAD = """# Native families

These are the values of `model_type` that run [natively](models.md). `make docs` generates the lists from the code.
"""


def table(title: str, head: str, rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield from (f"## {title}", "", f"| {head} |", "| --- " * (head.count("|") + 1) + "|")
    yield from ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    yield ""


def spelt(names: Iterable[str]) -> str:
    return ", ".join(f"`--{name.replace('_', '-')}`" for name in names)


def described(action: argparse.Action) -> tuple[str, str]:
    first, *others = action.option_strings
    flags = [first, *(flag for flag in others if not flag.startswith("--no-"))]
    choices = action.choices or (str(action.metavar)[1:-1].split(",") if "{" in str(action.metavar) else ())
    listed = f". One of {', '.join(f'`{each}`' for each in choices)}" * bool(choices)
    return ", ".join(f"`{flag}`" for flag in flags), f"{action.help}{listed}"


def own_flags() -> dict[str, list[tuple[str, str]]]:
    serve.add_arguments(parser := argparse.ArgumentParser(add_help=False, conflict_handler="resolve"))
    sections = defaultdict(list)
    for group in parser._action_groups:
        title = "Modes of `serve`" if group is parser._optionals else str(group.title)
        for action in group._group_actions:
            title = SECTIONS.get(action.dest, title) if group.title == "engine" else title
            if action.option_strings and action.help != argparse.SUPPRESS:
                sections[title[0].upper() + title[1:]].append(described(action))
    return sections


def flags_page() -> str:
    lines = [HEAD, *table("Commands", "command | what it does", ((f"`{c}`", text) for c, text in COMMANDS.items()))]
    for title, rows in own_flags().items():
        lines += table(title, "flag | meaning", rows)
    refused = defaultdict(list)
    for name, argument in vllm.ARGUMENTS.items():
        refused[argument.missing].append(name)
    del refused[None]
    rows = [(str(feature), spelt(names)) for feature, names in refused.items()]
    return "\n".join([*lines, *table("vLLM's flags that are refused", "what is missing | flags", rows)])


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def families_page() -> str:
    filming = [kind for kind, family in VISION_FAMILIES.items() if vision_class(family.processor).takes_videos]
    kinds: dict[str, Iterable[str]] = {
        "Text": FAMILIES,
        "Only the text model": TEXT_HALVES,
        "Images": VISION_FAMILIES,
        "Video": filming,
        "Encoders": ENCODER_FAMILIES,
    }
    lines = [FAMILIES_HEAD, *(f"- **{title}:** {quoted(sorted(names))}." for title, names in kinds.items())]
    lines += ["", "## GGUF", "", f"- **Architectures:** {quoted(ARCHITECTURES)}."]
    return "\n".join([*lines, f"- **Image encoders,** in `mmproj` files: {quoted(PROJECTORS)}.", ""])


PAGES = {"flags.md": flags_page, "families.md": families_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write())
