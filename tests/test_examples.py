import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_lowers_the_imbalance():
    even, solved = map(float, re.findall(r"imbalance (\S+\d)", output_of("examples/demo.py")))
    assert 1 <= solved < even - 0.05


def test_the_readme_snippets_run():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert snippets
    output_of("-c", "\n".join(snippets))
