import re
from collections import Counter

from tests.servers import ROOT


def test_one_class_name_means_one_thing():
    sources = "\n".join(file.read_text() for file in (ROOT / "backend/halimede").rglob("*.py"))
    names = Counter(re.findall(r"^class ([A-Z]\w*)", sources, re.MULTILINE))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
