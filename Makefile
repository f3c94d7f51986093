PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
BIN = $(VENV)/bin
PACKAGES = slurmctld slurmd slurm-client libslurm-dev munge gcc libc6-dev iproute2 git python3

.PHONY: demo test test-fast lint soak test-matrix bench system-packages

demo: $(VENV)/.installed
	$(BIN)/gpuhooks run --simulate 4xh100 --gpus 0,1 --gpu-clock 1320 --gpu-sample 0.25s -- \
		sh -c '$(BIN)/gpuhooks simulate load --gpu 0 --seconds 3 & sleep 1; \
			$(BIN)/gpuhooks simulate load --gpu 1 --seconds 1.5 --work membw; wait'

# Most of the time goes in waiting for Slurm, so there are more workers than a small machine's cores.
test: $(VENV)/.test system-packages
	$(BIN)/pytest -n 3 --dist loadgroup $(PYTEST_ARGS)

test-fast: $(VENV)/.test
	$(BIN)/pytest -n 3 --dist loadgroup -m 'not slurm and not slow' $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.test system-packages
	PYTHONPATH=tests $(BIN)/python tests/soak.py $(SOAK_ARGS)

test-matrix:
	tests/matrix/run $(PYTEST_ARGS)

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/hooks.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=23'
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

system-packages:
	@tests/install-packages $(PACKAGES)
