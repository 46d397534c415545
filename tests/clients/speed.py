"""Measures one client's steps a second in each language, against `serve --no-train` on CartPole."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.clients.conftest import built_driver
from tests.clients.driving import Driver

STEPS, ROUNDS = 2000, 9
POLICY = Path(__file__).parents[1] / "samples/policy-v1.onnx"


def main(languages):
    drivers = {language: Driver(built_driver(language, "-O2"), {}) for language in languages}
    serve = [Path(sys.executable).with_name("external-env"), "serve", "--no-train", "--port", "0"]
    with subprocess.Popen(
        [*serve, "--resume", POLICY], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(line for line in server.stderr if "Listening" in line).split()[-1]
            rates = {language: [] for language in languages}
            for driver in drivers.values():
                driver("connect", address=address)
            for _ in range(ROUNDS):
                for language, driver in drivers.items():
                    started = time.perf_counter()
                    driver("play", steps=STEPS, observation=[0.01, 0.02, 0.03, 0.04])
                    rates[language].append(STEPS / (time.perf_counter() - started))
        finally:
            server.terminate()
            for driver in drivers.values():
                driver.kill()
    for language, own in rates.items():
        print(f"{language}: {statistics.median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f})")


if __name__ == "__main__":
    main(sys.argv[1:] or ["python", "cpp", "csharp", "node"])
