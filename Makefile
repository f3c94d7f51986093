PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
BIN = $(VENV)/bin
PACKAGES = slurmctld slurmd slurm-client libslurm-dev munge gcc libc6-dev iproute2 git python3 busybox \
	slurmdbd mariadb-server-core prometheus prometheus-node-exporter
# SchedMD's packages bring their own headers, and conflict with Debian's.
BUILD_PACKAGES = $(if $(wildcard /usr/include/slurm/spank.h),,libslurm-dev) gcc libc6-dev python3
RPM_PACKAGES = rpm rpmlint cpio $(BUILD_PACKAGES)
DEB_PACKAGES = build-essential debhelper python3-pip $(BUILD_PACKAGES)
# For the source RPM: host, el8, el9 or el10; x86_64 or aarch64.
TARGET = host
ARCH = $(shell uname -m)
RELEASE = 1
LINTED_DEBS = dist/*.deb
# EL8's python3 is 3.6.
SRPM_PYTHON = $(shell $(PYTHON) -c 'import zoneinfo' 2>/dev/null && echo $(PYTHON) || echo python3.12)
ON_DEBIAN = ! command -v dpkg-query >/dev/null ||

.PHONY: demo test test-fast test-long lint soak test-matrix bench system-packages
.PHONY: srpm rpm lint-rpm test-rpm rpm-packages deb lint-deb test-deb deb-packages pins

demo: $(VENV)/.installed
	$(BIN)/gpuhooks run --simulate 4xh100 --gpus 0,1 --gpu-clock 1320 --gpu-sample 0.25s -- \
		sh -c '$(BIN)/gpuhooks simulate load --gpu 0 --seconds 3 & sleep 1; \
			$(BIN)/gpuhooks simulate load --gpu 1 --seconds 1.5 --work membw; wait'

# Most of the time goes in waiting for Slurm, so there are more workers than a small machine's cores.
test: $(VENV)/.test system-packages
	$(BIN)/pytest -n 4 --dist loadgroup $(PYTEST_ARGS)

test-long:
	GPUHOOKS_TEST_LONG=1 $(MAKE) --no-print-directory test

test-fast: $(VENV)/.test
	$(BIN)/pytest -n 3 --dist loadgroup -m 'not slurm and not slow' $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.test system-packages
	PYTHONPATH=tests $(BIN)/python -m soak $(SOAK_ARGS)

test-matrix: $(VENV)/.test
	tests/matrix/run $(PYTEST_ARGS)

bench: $(VENV)/.test
	$(BIN)/python benchmarks/run.py $(BENCH_ARGS)

# CHECK_PYTHON names a Python that has the dependencies, for a node that can't reach an index.
.PHONY: check-gpu
check-gpu: $(if $(CHECK_PYTHON),,$(VENV)/.installed)
	$(or $(CHECK_PYTHON),$(BIN)/python) -m benchmarks.check_gpu $(CHECK_ARGS)

srpm:
	@$(ON_DEBIAN) tests/install-packages rpm
	PYTHONPATH=packaging $(SRPM_PYTHON) -B packaging/rpm/srpm.py --target $(TARGET) --arch $(ARCH) --release $(RELEASE)

# dist/ then holds this build's packages and no others.
rpm: rpm-packages
	rm -f dist/*.rpm
	$(MAKE) --no-print-directory srpm
	packaging/rpm/build dist/*.src.rpm dist $(RPMBUILD_ARGS)

lint-rpm: rpm
	packaging/rpm/lint dist/*.rpm

test-rpm: rpm
	@tests/install-packages debootstrap python3-pip
	tests/packages/run rpm $(PYTEST_ARGS)

deb: deb-packages
	rm -f dist/*.deb
	PYTHONPATH=packaging $(PYTHON) -B packaging/deb/build.py --release $(RELEASE) $(DEB_ARGS)

lint-deb: deb
	@tests/install-packages lintian
	packaging/deb/lint $(LINTED_DEBS)

test-deb: deb
	@tests/install-packages debootstrap python3-pip
	tests/packages/run deb $(PYTEST_ARGS)

pins: $(VENV)/.installed
	$(BIN)/pip install --quiet uv
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -B packaging/wheels.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=23'
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@

system-packages:
	@tests/install-packages $(PACKAGES)

rpm-packages:
	@$(ON_DEBIAN) tests/install-packages $(RPM_PACKAGES)

deb-packages:
	@tests/install-packages $(DEB_PACKAGES)
