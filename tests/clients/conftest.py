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


def built_driver(language):
    """Returns its command."""
    folder, source = BUILD / language, DRIVERS / language
    if language == "cpp":
        subprocess.run(["cmake", "-S", source, "-B", folder, "-DCMAKE_CXX_FLAGS=-O1"], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
        return [folder / "driver"]
    if language == "csharp":
        options = "-c Release -warnaserror --disable-build-servers --artifacts-path".split()  # noqa: SIM905
        subprocess.run(["dotnet", "build", source, *options, folder], check=True)
        return ["dotnet", folder / "bin/Driver/release/Driver.dll"]
    if language == "node":
        return ["node", DRIVERS / "driver.mjs"]
    return [sys.executable, DRIVERS / "driver.py"]


@pytest.fixture(scope="session")
def driver_commands():
    return {}


@pytest.fixture(params=["python", "node", "cpp", "csharp"])
def language(request):
    return request.param


@pytest.fixture
def new_driver(language, driver_commands):
    if language not in driver_commands:
        driver_commands[language] = built_driver(language)
    with ExitStack() as cleanup:

        def start(**variables):
            driver = Driver(driver_commands[language], variables)
            cleanup.callback(driver.kill)
            return driver

        yield start
