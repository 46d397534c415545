"""What differs between the languages of the projects that ``external-env new`` writes."""

import enum
from dataclasses import dataclass
from pathlib import Path

import external_env
from external_env.errors import ConfigurationError


class Language(str, enum.Enum):
    python = "python"
    cpp = "cpp"
    csharp = "csharp"
    node = "node"


@dataclass(frozen=True)
class Toolchain:
    """The values of the placeholders in the templates."""

    needs: str
    toolchain: str
    """The step of a GitHub workflow that installs it."""
    build: str
    run: str
    simulator: str
    loop: str


TOOLCHAINS = {
    Language.cpp: Toolchain(
        "a C++17 compiler, CMake, libcurl and nlohmann/json",
        "run: sudo apt-get update && sudo apt-get install -y "
        "libcurl4-openssl-dev nlohmann-json3-dev",
        "cmake -S . -B build -DCMAKE_BUILD_TYPE=Release\ncmake --build build",
        "build/sim",
        "greenhouse.hpp",
        "main.cpp",
    ),
    Language.csharp: Toolchain(
        "the .NET 8 SDK",
        'uses: actions/setup-dotnet@v4\n        with:\n          dotnet-version: "8.0.x"',
        "dotnet build -c Release --disable-build-servers --artifacts-path build",
        "dotnet build/bin/sim/release/sim.dll",
        "Greenhouse.cs",
        "Program.cs",
    ),
    Language.node: Toolchain(
        "Node 18.17 or later",
        'uses: actions/setup-node@v4\n        with:\n          node-version: "20"',
        "node --check main.js",
        "node main.js",
        "greenhouse.js",
        "main.js",
    ),
}
_NOT_COPIED = ("cartpole.js", "ExternalEnv.csproj")


def client_files(language: Language) -> dict[Path, str]:
    """Returns the client's source, from a checkout or from where a wheel has installed it."""
    package = Path(external_env.__file__).parent
    homes = [package.parent, *(each / "share" / "external-env" for each in package.parents)]
    for folder in (home / "clients" / language.value for home in homes):
        if folder.is_dir():
            return {
                Path("client", file.name): file.read_text(encoding="utf-8")
                for file in sorted(folder.iterdir())
                if file.is_file() and file.name not in _NOT_COPIED
            }
    raise ConfigurationError(
        f"This installation lacks the client for {language.value}. Install external-env again."
    )
