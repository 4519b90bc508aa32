"""Reads the manual's snippets."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def blocks(page, language="python"):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert found
    return found
