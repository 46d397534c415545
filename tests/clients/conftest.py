"""Builds each language's driver once. These tests run under ``make test-clients``."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.clients.driving import Driver
from tests.net.conftest import serve

__all__ = ["serve"]

DRIVERS = Path(__file__).with_name("drivers")
BUILD = Path(__file__).parents[2] / "build/drivers"


def built_driver(language, optimisation="-O0"):
    """Returns its command."""
    folder, source = BUILD / language, DRIVERS / language
    if language == "cpp":
        folder = BUILD / f"cpp{optimisation}"
        subprocess.run(
            ["cmake", "-S", source, "-B", folder, f"-DCMAKE_CXX_FLAGS={optimisation}"], check=True
        )
        subprocess.run(["cmake", "--build", folder], check=True)
        return [folder / "driver"]
    if language == "csharp":
        options = "-c Release -warnaserror --disable-build-servers --artifacts-path".split()  # noqa: SIM905
        subprocess.run(["dotnet", "build", source, *options, folder], check=True)
        return ["dotnet", folder / "bin/Driver/release/Driver.dll"]
    if language == "node":
        return ["node", DRIVERS / "driver.mjs"]
    return [sys.executable, DRIVERS / "driver.py"]


@pytest.fixture(scope="session", params=["python", "node", "cpp", "csharp"])
def driver_command(request):
    return built_driver(request.param)


@pytest.fixture
def new_driver(driver_command):
    with ExitStack() as cleanup:

        def start(**variables):
            driver = Driver(driver_command, variables)
            cleanup.callback(driver.kill)
            return driver

        start.is_python = driver_command[0] == sys.executable
        yield start
