PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# Else each of the tests' hundreds of processes compiles what it imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo check test test-long test-stand-in test-cluster test-incidents test-launchers test-wheel test-versions gpu-kit bench soak simulate differential

setup: $(READY)

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/nvres demo

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(READY)
	$(BIN)/pytest --numprocesses 3

# Further cases of what `test`, `test-stand-in` and `test-cluster` cover. The last needs root.
test-long: $(READY)
	TEST_DEVICE=stand-in $(BIN)/pytest --numprocesses 3 -m long
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m long tests/cluster

# The GPU scenarios, on an asynchronous device that runs on the CPU.
test-stand-in: $(READY)
	TEST_DEVICE=stand-in $(BIN)/pytest --numprocesses 4 tests/gpu

# Needs root: network namespaces, nftables, and a private Slurm and etcd.
test-cluster: $(READY)
	$(BIN)/pytest --numprocesses 3 --dist loadgroup tests/cluster

# Each kind of fault in a real job, one at a time since they are timed.
test-incidents: $(READY)
	$(BIN)/pytest tests/incidents

# Every launcher and trainer with its real package, in an environment of its own. Needs mpirun.
LAUNCHERS := .versions/launchers
$(LAUNCHERS)/.ready: pyproject.toml
	test -x $(LAUNCHERS)/bin/python || $(PYTHON) -m venv $(LAUNCHERS)
	$(LAUNCHERS)/bin/pip install --quiet torch==2.13.0
	$(LAUNCHERS)/bin/pip install --quiet --editable '.[launchers]' torch==2.13.0
	touch $@

test-launchers: $(LAUNCHERS)/.ready
	$(LAUNCHERS)/bin/pytest --numprocesses 2 -m '' tests/launchers

test-wheel: $(READY)
	.ci/wheel

# The oldest and newest Python and torch. Another pair: `make test-versions PAIRS=3.12-2.9`.
PAIRS ?= 3.10-2.8 3.13-2.14 3.15-2.16
test-versions:
	.ci/versions $(PAIRS)

# For another target: `make gpu-kit KIT_FLAGS='--python 3.11 --machine aarch64'`.
gpu-kit: $(READY)
	$(BIN)/python -m tests.gpu.kit.pack $(KIT_FLAGS)

# One at a time: `make bench ONLY=restart`.
bench: $(READY)
	$(BIN)/python -m tests.benchmarks $(ONLY)

# The last three need root, for network namespaces.
soak: $(READY)
	$(BIN)/python -m tests.soak ddp
	$(BIN)/python -m tests.soak fsdp
	$(BIN)/python -m tests.soak hosts
	$(BIN)/python -m tests.soak home
	$(BIN)/python -m tests.soak etcd

simulate: $(READY)
	seq 0 10000 990000 | xargs -P $$(nproc) -I N sh -c '$(BIN)/python -m tests.simulation.schedules N $$((N + 10000))'

differential: $(READY)
	$(BIN)/python -m tests.sdk.training.differential 0 2000
