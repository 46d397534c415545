"""Measures how many small faults in RLlib the quick gate catches.

Run ``make gate-power``. The arguments are the number of mutants and the seed.

A mutant changes one operator, constant or statement in a line of RLlib that our own tests execute,
whether or not the gate reaches it. It is planted in this process, by replacing one function's code.
Then some of the quick checks that execute that line run, and their results are compared with those
from before as the gate compares them. The checks with remote runners are left out, since another
process would not have the mutant. So the count is a lower bound.

The lines that the tests execute, and no check does, go to ``build/gate-power/missed.txt``.
"""

import ast
import gc
import importlib
import random
import signal
import sys
import types
from pathlib import Path

import coverage
import ray.rllib

from external_env._process.libraries import quiet_libraries
from external_env.gate.catalogue import Selection
from external_env.gate.checks import Verdict
from external_env.gate.findings import Severity, compare
from external_env.gate.results import CheckResult, CheckStatus, Side
from external_env.rllib import private_ray

RLLIB = Path(ray.rllib.__file__).parent
OUT = Path("build/gate-power")
# The Makefile has the tests write this.
TESTS_COVERAGE = OUT / "tests.coverage"
SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult},
    **{ast.USub: ast.UAdd, ast.Pow: ast.Mult},
}
NAMES = {"min": "max", "max": "min", "mean": "sum", "sum": "mean", "exp": "abs", "argmax": "argmin"}
# Lines that only report, or only describe shapes and spaces, are not part of the update.
REPORTING = ("metrics", "stats", "logger", "log_once", "deprecat", "assert", "warn", "raise ")
LIMIT_S, MOST_CHECKS = 30, 10


def mutate(node):
    """Changes the node in place, and returns whether there was anything to change."""
    if isinstance(node, ast.BinOp | ast.AugAssign | ast.UnaryOp) and type(node.op) in SWAPS:
        node.op = SWAPS[type(node.op)]()
    elif isinstance(node, ast.Constant) and type(node.value) is float:
        node.value = node.value * 2 or 1.0
    elif isinstance(node, ast.Attribute) and node.attr in NAMES:
        node.attr = NAMES[node.attr]
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        # The call stays in the source, so that the function keeps its closure.
        skipped = ast.BoolOp(ast.And(), [ast.Constant(None), node.value])
        node.value = ast.fix_missing_locations(ast.copy_location(skipped, node.value))
    else:
        return False
    return True


def sites(file, executed):
    """Yields the number and the line of each node that can be mutated in an executed function."""
    module = ast.parse(file.read_text())
    eligible = {
        id(node)
        for function in ast.walk(module)
        if isinstance(function, ast.FunctionDef) and "stats" not in function.name
        for statement in ast.walk(function)
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Expr)
        and not any(word in ast.unparse(statement) for word in REPORTING)
        for node in ast.walk(statement)
    }
    for number, node in enumerate(list(ast.walk(module))):
        if id(node) in eligible and getattr(node, "lineno", 0) in executed and mutate(node):
            yield number, node.lineno


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def plant(file, number):
    """Returns the mutant's line, its description, and the functions to restore with their code."""
    module = ast.parse(file.read_text())
    node = list(ast.walk(module))[number]
    before = ast.unparse(node)
    mutate(node)
    codes = {
        (c.co_name, c.co_firstlineno): c for c in code_objects(compile(module, str(file), "exec"))
    }
    changed = []
    for each in gc.get_objects():
        if type(each) is types.FunctionType and each.__code__.co_filename == str(file):
            old = each.__code__
            new = codes[old.co_name, old.co_firstlineno]
            if new.co_freevars == old.co_freevars:
                changed.append((each, old))
                each.__code__ = new
    text = f"{file.relative_to(RLLIB)}:{node.lineno}: {before[:70]} -> {ast.unparse(node)[:70]}"
    return node.lineno, text, changed


def run(check):
    module, name = check.function.split(".")
    function = getattr(importlib.import_module(f"external_env.gate.checks.{module}"), name)
    signal.alarm(LIMIT_S)
    try:
        return function(*check.arguments) or CheckResult(CheckStatus.PASSED)
    except Verdict as error:
        return CheckResult(CheckStatus.FAILED, str(error))
    except Exception as error:  # A mutant may have broken even the error's text.
        return CheckResult(CheckStatus.ERROR, type(error).__name__)
    finally:
        signal.alarm(0)


def time_out(*_):
    raise TimeoutError


def is_regression(check, before):
    sides = (Side("", {}, {check.id: each}) for each in (before, run(check)))
    return any(each.severity is Severity.REGRESSION for each in compare(*sides))


def lines_in(data):
    return {Path(file): set(data.lines(file)) for file in data.measured_files()}


def write_missed(by_tests, by_checks):
    missed = {
        file.relative_to(RLLIB): {line for _, line in sites(file, own)}.difference(
            *(each.get(file, ()) for each in by_checks)
        )
        for file, own in by_tests.items()
    }
    rows = sorted(missed.items(), key=lambda row: -len(row[1]))
    (OUT / "missed.txt").write_text("".join(f"{f}: {sorted(own)}\n" for f, own in rows if own))


def main(count=70, seed=0):
    signal.signal(signal.SIGALRM, time_out)
    (data := coverage.CoverageData(str(TESTS_COVERAGE))).read()
    by_tests, baseline, lines = lines_in(data), {}, {}
    for check in Selection(quick=True).checks():
        if check.kind == "probe" or check.id.endswith("remote"):
            continue
        measured = coverage.Coverage(data_file=None, config_file=False, include=f"{RLLIB}/*")
        with measured.collect():
            baseline[check] = run(check)
        lines[check] = lines_in(measured.get_data())
    write_missed(by_tests, lines.values())
    everywhere = [(f, n) for f in sorted(by_tests) for n, _ in sites(f, by_tests[f])]
    checks = [each for each in baseline if baseline[each].status is CheckStatus.PASSED]
    random.Random(seed).shuffle(checks)
    checks.sort(key=lambda check: check.kind == "known")  # These take longest.
    caught = 0
    for done, (file, number) in enumerate(random.Random(seed).sample(everywhere, count), 1):
        line, text, changed = plant(file, number)
        reached = [check for check in checks if line in lines[check].get(file, ())][:MOST_CHECKS]
        catcher = next(
            (check.id for check in reached if is_regression(check, baseline[check])), None
        )
        for function, code in changed:
            function.__code__ = code
        caught += catcher is not None
        print(
            f"{caught} of {done}",
            f"caught by {catcher}" if catcher else "SURVIVED" if reached else "NOT REACHED",
            text,
            flush=True,
        )


if __name__ == "__main__":
    quiet_libraries()
    with private_ray("local", num_cpus=4):
        main(*map(int, sys.argv[1:]))
