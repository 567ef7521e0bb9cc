"""The examples in the manual run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if blocks(path, "python")])
def test_examples(page, planned, capsys):
    exec(compile("\n".join(blocks(PAGES[page], "python")), page, "exec"), {"__name__": "example"})
    assert planned or page == "backends.md"
    if page == "patching.md":
        assert capsys.readouterr().out == blocks(PAGES[page], "text")[0]


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text(encoding="utf-8")):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
