"""Writes docs/flags.md and docs/families.md from the code. `make docs` runs it, and a test checks them."""

import argparse
import sys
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
    "allowed_media_domains": "Images",
    "video_num_frames": "Video",
    "max_num_seqs": "Scheduling",
    "speculative_config": "Speculation",
    "enable_lora": "Adapters",
    "block_size": "The KV cache",
    "tensor_parallel_size": "Ranks and machines",
    "enable_rollout_api": "Rollouts",
    "rank_timeout": "Timeouts and pacing",
    "enable_log_requests": "Logs of prompts and outputs",
}
HEAD = """# Flags

This page is generated from the code by `make docs`. [Configuration](configuration.md) explains where to give a setting.
In `model.json` and `LLM`, an engine flag has underscores: `--max-model-len` is `max_model_len`.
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


def by_file(classes: dict[str, type]) -> Iterator[tuple[str, str, str]]:
    """Each file's first line says what its families are."""
    kinds = defaultdict(list)
    for kind, family in classes.items():
        kinds[family.__module__].append(kind)
    for module, own in kinds.items():
        file = module.removeprefix("halimede.").replace(".", "/") + ".py"
        yield str(sys.modules[module].__doc__).splitlines()[0], quoted(own), f"`{file}`"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def families_page() -> str:
    head, seeing = "family | `model_type` | file", VISION_FAMILIES.items()
    filming = [kind for kind, family in seeing if vision_class(family.processor).takes_videos]
    lines = [
        "# Native families",
        "",
        "This page is generated from the code by `make docs`. [Models](models.md) explains it.",
        "",
    ]
    lines += table("Text", head, by_file(FAMILIES | TEXT_HALVES))
    lines += [f"Of {quoted(TEXT_HALVES)}, only the text model is served.", ""]
    lines += table("Images", head, by_file({kind: vision_class(family.model) for kind, family in seeing}))
    lines += [f"These also take video: {quoted(filming)}.", ""]
    lines += table("Encoders", head, by_file(ENCODER_FAMILIES))
    lines += ["## GGUF", "", f"- **Architectures:** {quoted(ARCHITECTURES)}."]
    return "\n".join([*lines, f"- **Image encoders,** in `mmproj` files: {quoted(PROJECTORS)}.", ""])


PAGES = {"flags.md": flags_page, "families.md": families_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write())
