"""Runs each page's snippets. A comment after `print` starts with the value, or with "about" it."""

import ast
import inspect
import re

import numpy as np
import pytest
import torch

from tests.processes import ROOT

PAGES = {
    page.name: program
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (program := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


def run(program):
    lines = program.splitlines()
    unseen = {number for number, line in enumerate(lines, 1) if "print(" in line}

    def compare(value):
        number = inspect.currentframe().f_back.f_lineno
        about, text = re.search(r"  # (about )?([^:]+)", lines[number - 1]).groups()
        found, stated = torch.as_tensor(value).detach().double().cpu(), ast.literal_eval(text)
        assert found.shape == np.shape(stated), lines[number - 1]
        assert found.numpy() == pytest.approx(np.double(stated), **tolerance(about)), lines[
            number - 1
        ]
        unseen.discard(number)

    exec(program, {"print": compare})
    assert not unseen


def tolerance(about):
    return {"rel": 0.01, "abs": 0.01} if about else {"rel": 1e-6}


@pytest.mark.parametrize("page", {"README.md": None, **PAGES})
def test_a_page_prints_what_it_says(page):
    run(PAGES[page])


@pytest.mark.parametrize("program", ["print([1, 2])  # [1, 3]", "if False: print(1)  # 1"])
def test_a_wrong_page_fails(program):
    with pytest.raises(AssertionError):
        run(program)
