import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml

from external_env.cli.new import Kind, _render
from tests.helpers import assert_one_line


def run_tests(project, *arguments):
    command = [Path(sys.executable).with_name("pytest"), "-q", "-rsf", "-p", "no:randomly"]
    return subprocess.run([*command, *arguments], cwd=project, text=True, capture_output=True)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("kind", [kind.value for kind in Kind])
@pytest.mark.extended("off-policy", "part-off-policy", "multi", "multi-agent", "client")
def test_a_new_project_passes_its_own_tests(run, tmp_path, kind):
    assert run("new", "warm-house", "--kind", kind).returncode == 0
    result = run_tests(tmp_path / "warm-house")
    assert result.returncode == 0, result.stdout
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 28


MUTATIONS = {
    "dropped": ("-room.discomfort", "0.0"),
    "negated": ("-room.discomfort", "room.discomfort"),
    "late": ("-room.discomfort", "-abs(room.days[-1][-2] - TARGET)"),
    "final": ("observe(room), truncated", "[room.days[-1][-2] - TARGET], truncated"),
}


@pytest.mark.slow
@pytest.mark.extended("dropped", "late", "final")
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_new_projects_tests_fail_on_a_wrong_loop(run, tmp_path, mutation):
    run("new", "warm-house")
    serving = tmp_path / "warm-house/warm_house/serving.py"
    serving.write_text(serving.read_text().replace(*MUTATIONS[mutation]))
    result = run_tests(tmp_path / "warm-house", "-k", "simulator_logged and new")
    assert "1 failed" in result.stdout


@pytest.mark.parametrize("kind", [kind.value for kind in Kind])
def test_no_project_makes_pip_look_for_our_name_on_an_index(kind):
    files = _render(Kind(kind), "house")
    lines = [line for text in files.values() for line in text.splitlines()]
    assert not [line for line in lines if re.search(r"""["']external.env[\["'>=]""", line)]
    assert not [line for line in lines if re.search(r"pip install.*external.env", line)]


def test_the_name_as_typed_is_only_the_folders(command, tmp_path):
    name = 'My "$plant" [2]'
    result = command("new", name)
    assert f"cd '{name}'" in result.stdout
    project = tmp_path / name
    assert {str(file.relative_to(project)) for file in project.rglob("*") if file.is_file()} == {
        ".github/workflows/ci.yml",
        ".gitignore",
        "README.md",
        "constraints.txt",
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
    assert "vars." not in str(workflow)  # A variable would show a URL's token in the log.
    assert (project / "constraints.txt").read_text() == f"ray=={metadata.version('ray')}\n"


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
def test_nothing_is_overwritten_or_shadowed(command, tmp_path, name, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes").write_text("mine")
    assert_one_line(command("new", name), message)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes", "taken"]
    assert (tmp_path / "taken" / "notes").read_text() == "mine"
