"""The manual's programs run. A block marked ``python`` is a program; ``py`` is a fragment."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from external_env.testing._report import ADAPTER_RULES, SERVING_RULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def programs(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def printed_numbers(program, folder):
    command = [sys.executable, "-c", program]
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    return [float(line) for line in output.stdout.splitlines() if re.fullmatch(r"[\d.]+", line)]


@pytest.mark.slow
def test_the_readme_learns(tmp_path):
    seeded = programs("README.md")[0].replace('recipe("ppo")', 'recipe("ppo", seed=0)')
    returns = printed_numbers(seeded, tmp_path)
    assert returns[-1] > 1.5 * returns[0]


@pytest.mark.slow
@pytest.mark.extended
def test_the_rllib_page_trains(tmp_path):
    (mean_return,) = printed_numbers(*programs("docs/rllib.md"), tmp_path)
    assert mean_return >= 8  # No CartPole episode is shorter.


@pytest.mark.slow
def test_the_guides_env_passes_the_guides_tests(pytester):
    env, tests = programs("docs/own-serving-env.md")
    pytester.makepyfile(tank=env, test_tank=tests)
    outcomes = pytester.runpytest_subprocess().parseoutcomes()
    assert outcomes["passed"] + outcomes.get("skipped", 0) == len(SERVING_RULES) + 1
    assert outcomes["passed"] >= len(SERVING_RULES) - 1


def test_the_manual_lists_every_rule():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/testing.md").read_text(), re.M)
    assert {rule for rule in listed if "-" in rule or rule == "builds"} == {
        *SERVING_RULES | ADAPTER_RULES
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        text = target.read_text() if target.is_file() else ""
        headings = [re.sub(r"[^\w -]", "", h).lower() for h in re.findall(r"^#+ (.*)", text, re.M)]
        if not target.exists() or (
            anchor and anchor not in [h.replace(" ", "-") for h in headings]
        ):
            broken.append((path, anchor))
    assert broken == []
