"""Executes the docs' Python snippets in page order, in one working directory."""

import contextlib
import pathlib
import re

import numpy as np
import pytest

from mql_tf.models import registry
from tests import samples

ROOT = pathlib.Path(__file__).parents[2]
# The other pages' snippets depend on the dataset and the export that `FIRST_PAGES` create.
FIRST_PAGES = [ROOT / "docs/training.md", ROOT / "docs/api.md"]


@pytest.mark.slow
def test_python_snippets(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(registry, "CUSTOM_MODELS", {})
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "clips").mkdir()
    rows = []
    for index in range(8):
        image = np.full((32, 32, 3), 255 * (index % 2), np.uint8)
        samples.write_video(tmp_path / f"clips/{index}.mp4", [image])
        rows.append((index, "Who is singing?", ["man", "woman"][index % 2]))
    samples.write_table(tmp_path / "questions.csv", rows)
    samples.write_video(tmp_path / "clip.mp4", [image])

    snippet_count = 0
    for page in dict.fromkeys([*FIRST_PAGES, *ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]):
        for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            snippet_count += 1
            if file_name := re.match(r"# (\w+\.py)\n", snippet):
                (tmp_path / file_name[1]).write_text(snippet)
                continue
            with contextlib.chdir(tmp_path):
                exec(compile(snippet, str(page), "exec"), {})
    assert snippet_count >= 7
    output = capsys.readouterr().out
    assert re.search(r"^(wo)?man [01]\.\d+$", output, re.MULTILINE) and "'a guitar'" in output
