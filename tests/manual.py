"""The manual's pages, and a way to run their Python examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
USER_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*USER_PAGES, *sorted(ROOT.glob("docs/dev/*.md"))]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def examples(page):
    return blocks(page.read_text(), "python")


def run_examples(page, given=(), replacing=()):
    """Run them in order in one scope, which is returned. `replacing` maps old text to new."""
    scope = dict(given, __name__="example")
    for example in examples(page):
        for old, new in dict(replacing).items():
            example = example.replace(old, new)
        exec(compile(example, page.name, "exec"), scope)
    return scope
