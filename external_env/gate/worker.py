"""Runs inside one side's interpreter: takes requests on standard input, and responds to each."""

import dataclasses
import faulthandler
import importlib
import json
import os
import platform
import resource
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from importlib import metadata
from typing import Any

from external_env._process.garbage import collect_garbage_less_often
from external_env.gate.catalogue import CHECKS, OLDEST_SUPPORTED_RAY, Check
from external_env.gate.results import CheckResult, CheckStatus


class _Worker:
    def __init__(self, say: Callable[..., None], cleanup: ExitStack) -> None:
        self._say = say
        self._cleanup = cleanup
        self._has_ray = False

    def hello(self, framework: str) -> None:
        needed = ["torch", "ray.rllib"]
        if framework == "tf2":
            # First, or RLlib turns eager execution off, and it cannot be turned on again.
            needed = ["tensorflow", "tf_keras", "tensorflow_probability", *needed]
        for name in needed:
            try:
                importlib.import_module(name)
            except Exception as error:
                traceback.print_exc()
                self._say(broken=f"import {name} raised {type(error).__name__}: {error}")
                return
        self._say(packages=versions())

    def check(self, check_id: str, **options: Any) -> None:
        print(f"--- {check_id}", flush=True)
        try:
            result = self._run(CHECKS[check_id], options)
        except Exception as error:
            traceback.print_exc()
            result = CheckResult(CheckStatus.ERROR, f"{type(error).__name__}: {error}")
        self._say(result=dataclasses.asdict(result))

    def pytest(self, **options: Any) -> None:
        from external_env.gate import user_tests

        user_tests.run(self._say, **options)

    def _run(self, check: Check, options: dict[str, Any]) -> CheckResult:
        import ray
        from packaging.version import Version

        from external_env._ray.private import private_ray
        from external_env.gate.checks import Verdict

        if check.kind != "probe" and Version(ray.__version__) < Version(OLDEST_SUPPORTED_RAY):
            return CheckResult(
                CheckStatus.UNSUPPORTED, f"our runners need Ray {OLDEST_SUPPORTED_RAY}"
            )
        module, name = check.function.split(".")
        function = getattr(importlib.import_module(f"external_env.gate.checks.{module}"), name)
        if check.needs_ray and not self._has_ray:
            # Never a running cluster: it has a Ray version of its own.
            self._cleanup.enter_context(private_ray("local", num_cpus=4))
            self._has_ray = True
        try:
            outcome = function(*check.arguments, **options)
        except Verdict as verdict:
            return CheckResult(verdict.status, str(verdict))
        return outcome or CheckResult(CheckStatus.PASSED)


def versions() -> dict[str, str]:
    installed = {d.name.lower(): d.version for d in metadata.distributions() if d.name}
    imported = {name: importlib.import_module(name).__version__ for name in ("ray", "torch")}
    return installed | imported | {"python": platform.python_version()}


def serve_requests(make_worker: Callable[[Callable[..., None], ExitStack], object]) -> None:
    """Each request names a method of the worker, which responds through a callback."""

    def say(**message: Any) -> None:
        print(json.dumps({"gate": message}), file=responses, flush=True)

    # The two streams become ours alone: anything may print, or read its input.
    requests, responses = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.register_at_fork(after_in_child=responses.close)  # Or a child would hide our death.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    with ExitStack() as cleanup:
        worker = make_worker(say, cleanup)
        for request in map(json.loads, requests):
            getattr(worker, request.pop("do"))(**request)


if __name__ == "__main__":
    collect_garbage_less_often()
    serve_requests(_Worker)
