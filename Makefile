# Every target sets up the virtual environment by itself.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PARALLEL := -n 2 --dist worksteal
# .ci/toolchains puts .NET here, if the machine has none.
TOOLCHAINS := PATH="$(CURDIR)/build/dotnet/lib/dotnet:$$PATH" DOTNET_CLI_TELEMETRY_OPTOUT=1 DOTNET_NOLOGO=1

.PHONY: train test test-all test-quick test-clients test-projects test-thorough fuzz faults known-answers learning cpu-time diagnosis kit-power kit-programs client-speed calibration coverage mutants docs wheels lint gate gate-recipes gate-power install

train: $(READY)
	$(BIN)/external-env train --stop-return 80 $(ARGS)

test: $(READY)
	$(BIN)/pytest $(PARALLEL) --no-extended $(ARGS)

test-all: $(READY)
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-quick: $(READY)
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

test-clients: $(READY)
	$(TOOLCHAINS) $(BIN)/pytest --toolchains -m toolchain --no-extended tests/clients $(ARGS)

test-projects: $(READY)
	$(TOOLCHAINS) $(BIN)/pytest --toolchains -m toolchain tests/clients/test_projects.py tests/net $(ARGS)

test-thorough: $(READY)
	$(BIN)/pytest $(PARALLEL) --hypothesis-profile thorough --timeout 3600 \
		tests/differential/test_paths.py tests/test_matrix*.py tests/test_state_machine.py $(ARGS)

fuzz: $(READY)
	$(BIN)/pytest $(PARALLEL) --hypothesis-profile thorough --timeout 3600 tests/net -k no_message $(ARGS)

faults: $(READY)
	$(BIN)/pytest $(PARALLEL) --hypothesis-profile thorough --timeout 3600 -rP --show-capture stdout \
		tests/net/test_fault_schedules.py $(ARGS)

known-answers: $(READY)
	$(BIN)/pytest $(PARALLEL) --whole-matrix tests/known_answers $(ARGS)

learning: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt stable-baselines3
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.learning.suite $(ARGS)

cpu-time: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt stable-baselines3
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.learning.cpu_time $(ARGS)

diagnosis: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.diagnosis.study $(ARGS)

kit-power: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.testing.power $(ARGS)

kit-programs: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.program.corpus $(ARGS)

client-speed: $(READY)
	$(TOOLCHAINS) $(BIN)/python -m tests.clients.speed $(ARGS)

calibration: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.offline.calibration $(ARGS)

coverage: $(READY)
	$(BIN)/pytest tests/core tests/test_env.py --cov

mutants: $(READY)
	rm -rf mutants
	$(BIN)/mutmut run
	$(BIN)/mutmut results

docs: $(READY)
	$(BIN)/mkdocs build --strict --site-dir build/manual

wheels: $(READY)
	.ci/wheels $(BIN)

# These are the tests that run RLlib in their own process. Given a module's name and not its folder,
# coverage would import Ray twice, which crashes it.
build/gate-power/tests.coverage: $(READY)
	mkdir -p $(@D)
	COVERAGE_FILE=$@ $(BIN)/pytest $(PARALLEL) --no-extended --cov-config /dev/null \
		--cov "$$($(BIN)/python -c 'import ray; print(ray.__path__[0])')/rllib" \
		--cov-report= --timeout 600 tests/rllib tests/policy tests/training tests/offline/test_import.py

gate-power: build/gate-power/tests.coverage
	$(BIN)/python -m tests.gate.power $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/structure.py

# What passes on the tested Ray must pass on the oldest that we support.
OLDEST_RAY := $(BIN)/external-env gate --candidate 2.44.1 --quick --allow .ci/gate-allow.toml

gate: $(READY)
	$(OLDEST_RAY) $(ARGS)

gate-recipes: $(READY)
	$(OLDEST_RAY) --only 'contract/*' --only 'known/new/*-recipe' --only 'update/*-recipe' \
		--only 'update/*-agents' $(ARGS)

install: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
