"""The manual's code runs, and its links lead somewhere."""

import logging
import re
import runpy
from pathlib import Path

import pytest
import torch

from tests.helpers import counted
from torch2xla.converters import TABLE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run.*?-->\n+)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def scripts():
    """Each page's blocks as one script. The part before its first download is also a quick test."""
    for page in PAGES:
        blocks = [code for not_run, code in BLOCK.findall(page.read_text()) if not not_run]
        local = next((i for i, code in enumerate(blocks) if "from_pretrained" in code), len(blocks))
        if local:
            yield pytest.param(blocks[:local], id=page.name)
        if local < len(blocks):
            yield pytest.param(blocks, id=f"{page.name}-downloads", marks=pytest.mark.slow)


@pytest.fixture
def settings_restored(monkeypatch):
    logger, allow_rnn = logging.getLogger("torch2xla"), torch._dynamo.config.allow_rnn
    level = logger.level
    monkeypatch.setattr(TABLE, "custom", dict(TABLE.custom))
    yield
    logger.setLevel(level)
    torch._dynamo.config.allow_rnn = allow_rnn


@pytest.mark.parametrize("blocks", list(scripts()))
def test_the_code_runs(blocks, tmp_path, monkeypatch, settings_restored):
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(blocks))
    with counted() as grown:
        runpy.run_path("page.py", run_name="__main__")
    assert grown.xla_calls > 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
