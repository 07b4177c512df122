"""The pages of the manual, and their blocks of code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def name_of_page(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def is_signature(block):
    """Such a block shows parameters, with a bare star before those that are keywords only."""
    return ", *, " in block


def python_examples(page):
    return [block for block in blocks(page, "python") if not is_signature(block)]
