import re
import runpy

from halimede.config import vllm
from halimede.config.engine import EngineConfig
from halimede.serving.dialects.routes import DIALECTS
from halimede.serving.gateway.rollouts import ROUTES
from tests.servers import ROOT

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_generated_pages_are_current_and_whole():
    for script in ("reference.py", "performance.py"):
        for name, write in runpy.run_path(str(ROOT / "build" / script))["PAGES"].items():
            assert (ROOT / "docs" / name).read_text() == write(), "run `make docs`"
    page = (ROOT / "docs/flags.md").read_text()
    names = [*EngineConfig.model_fields, *(name for name, each in vllm.ARGUMENTS.items() if each.missing)]
    assert [name for name in names if f"`--{name.replace('_', '-')}`" not in page] == []


def test_every_route_is_in_the_manual():
    page = (ROOT / "docs/openai.md").read_text()
    assert [path for dialect in DIALECTS for path in dialect.paths if f"{path}`" not in page] == []


def test_every_route_for_rollouts_is_in_its_guide():
    page = (ROOT / "docs/guides/rollouts.md").read_text()
    assert [path for path in ROUTES if f"`{path}`" not in page] == []


def test_every_link_leads_somewhere_and_every_page_is_linked():
    reached, broken = {PAGES[0]}, []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            reached.add(target := (page.parent / path).resolve() if path else page)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == [] and set(PAGES) <= reached
