import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from external_env.cli.new import Kind
from tests.helpers import assert_one_line


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", [kind.value for kind in Kind])
@pytest.mark.extended("off-policy", "multi")
def test_a_new_project_passes_its_own_tests(run, tmp_path, kind):
    assert run("new", "warm-house", "--kind", kind).returncode == 0
    pytest_command = [Path(sys.executable).with_name("pytest"), "-q", "-rs"]
    result = subprocess.run(
        pytest_command, cwd=tmp_path / "warm-house", text=True, capture_output=True
    )
    assert result.returncode == 0, result.stdout
    # The two rules about logged actions apply only to the kinds that log.
    assert ("14 passed" if "off-policy" in kind else "12 passed, 2 skipped") in result.stdout


def test_the_name_as_typed_is_only_the_folders(run, tmp_path):
    name = 'My "$plant" [2]'
    result = run("new", name)
    assert f"cd '{name}'" in result.stdout
    project = tmp_path / name
    assert {str(file.relative_to(project)) for file in project.rglob("*") if file.is_file()} == {
        ".github/workflows/ci.yml",
        ".gitignore",
        "README.md",
        "my_plant_2/__init__.py",
        "my_plant_2/serving.py",
        "my_plant_2/simulator.py",
        "pyproject.toml",
        "tests/test_serving.py",
        "train.py",
    }
    assert 'name = "my_plant_2"' in (project / "pyproject.toml").read_text()
    workflow = yaml.safe_load((project / ".github/workflows/ci.yml").read_text())
    assert workflow["jobs"]["test"]["steps"][-1] == {"run": "pytest"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("taken", "taken exists already"),
        ("taken/notes", "exists already"),
        ("taken/notes/inner", "Cannot write to"),
        ("2nd", "No Python package can be named after '2nd'"),
        ("class", "No Python package"),
        ("json", "A module named json exists already"),
    ],
)
def test_nothing_is_overwritten_or_shadowed(run, tmp_path, name, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes").write_text("mine")
    assert_one_line(run("new", name), message)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes", "taken"]
    assert (tmp_path / "taken" / "notes").read_text() == "mine"
