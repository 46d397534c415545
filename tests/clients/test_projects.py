"""The projects that ``new --language`` writes. ``make test-projects`` runs these."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from external_env.cli._languages import TOOLCHAINS, Language

pytestmark = [pytest.mark.toolchain, pytest.mark.extended, pytest.mark.timeout(1200)]

# Each has the file, what is replaced in it, and the rule that must then fail.
MISTAKES = [
    ("loop", r"(?i).*log_?returns.*\n", "", "rewards-present"),
    ("simulator", r"vent = action\[1\]", "vent = 0.4", "actions-matter"),
]


def ci_steps(project):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"env": os.environ | {"PATH": path}, "capture_output": True, "text": True}
    return subprocess.run(["sh", "ci.sh"], cwd=project, **options)


@pytest.mark.parametrize("language", [each.value for each in TOOLCHAINS])
def test_a_project_passes_its_ci_steps_until_a_mistake_is_made(run, tmp_path, language):
    assert run("new", "house", "--language", language).returncode == 0
    result = ci_steps(project := tmp_path / "house")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed        actions-matter" in result.stdout
    assert "Verdict: better" in result.stdout
    assert (project / "policy.onnx").is_file()
    for part, right, wrong, rule in MISTAKES:
        file = project / getattr(TOOLCHAINS[Language(language)], part)
        file.write_text(re.sub(right, wrong, text := file.read_text()))
        result = ci_steps(project)
        assert result.returncode == 1, result.stdout + result.stderr
        assert re.search(rf"^(failed|suspect) +{rule}", result.stdout, re.M), result.stdout
        file.write_text(text)
