"""Checks what import-linter cannot: private modules, cycles between modules, and class names."""

import ast
import graphlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import grimp

PACKAGES = ("external_env", "serving_adapters", "mock_envs")


def private_imports(imports: dict[str, set[str]]) -> Iterator[str]:
    """A module whose name starts with an underscore is for the package that it lies in."""
    for importer, imported in imports.items():
        for module in imported:
            owner, is_private, _ = module.rpartition("._")
            if is_private and not f"{importer}.".startswith(f"{owner}."):
                yield f"{importer} imports {module}, which is private to {owner}."


def cycles(imports: dict[str, set[str]]) -> Iterator[str]:
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        yield f"These modules import each other: {' <- '.join(error.args[1])}."


def repeated_class_names() -> Iterator[str]:
    homes = defaultdict(list)
    for file in (file for package in PACKAGES for file in Path(package).rglob("*.py")):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(file))
    return (f"{name} is defined in {' and '.join(own)}." for name, own in homes.items() if own[1:])


if __name__ == "__main__":
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    sys.exit("\n".join([*private_imports(imports), *cycles(imports), *repeated_class_names()]) or 0)
