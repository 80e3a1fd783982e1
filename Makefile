PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(PATH):$(CURDIR)/.tools/bin:/usr/sbin
REAL_MODEL_CHECKS := $(wildcard tests/check_real_*.py)
OTHER_CHECKS := $(filter-out $(REAL_MODEL_CHECKS),$(wildcard tests/check_*.py))
IS_RECENT_PYTHON := import sys; sys.exit(sys.version_info < (3, 15) and "Python 3.15 or later is needed: make PYTHON=python3.15")
HAS_PYTHON_HEADERS := import os, sysconfig; exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))

.PHONY: run install images quick test gpu-test lint slow-checks benchmark-tools

run: install  # Flags go in ARGS, as in: make run ARGS="--port 8001"
	@exec $(BIN)/denoised serve $(ARGS)

install: .venv/.runtime
	@scripts/provide redis-server redis-server

images:  # TORCH_INDEX_URL=... chooses the build of torch, and BUILDER=docker or buildah the builder.
	@scripts/build-images $(BUILDER)

quick: .venv/.dev
	$(BIN)/pytest -n 2 -m "not processes and not lengthy" $(ARGS)

# Many tests mostly wait, so four at once suit two cores. ARGS="-n 0" runs one at a time.
test: install .venv/.dev
	@scripts/provide docker-compose docker-compose
	@scripts/provide weed seaweedfs
	@for program in chromium nginx g++ openssl curl; do scripts/provide $$program || exit; done
	$(BIN)/pytest -n 4 $(ARGS)

gpu-test: install .venv/.dev  # On this host's own GPU. The other targets run the same on a simulated one.
	REAL_GPU=1 $(BIN)/pytest tests/*_on_gpu.py tests/check_tuning.py tests/check_distilling.py $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real model takes two threads, so its checks run alone.
slow-checks: install .venv/.dev
	@scripts/provide docker-compose docker-compose
	@scripts/provide g++
	@$(BIN)/python -c '$(HAS_PYTHON_HEADERS)' || scripts/provide python3-dev
	$(BIN)/pytest $(REAL_MODEL_CHECKS) $(ARGS)
	$(BIN)/pytest -n 2 $(OTHER_CHECKS) $(ARGS)

benchmark-tools: install .venv/.dev
	$(INSTALL) --group benchmarks

.venv/.runtime: pyproject.toml constraints.txt
	@$(BIN)/python -c 'import pip; $(IS_RECENT_PYTHON)' 2>/dev/null \
		|| { $(PYTHON) -c '$(IS_RECENT_PYTHON)' && $(PYTHON) -m venv --clear .venv; }
	@echo "Installing into .venv; torch is large, so the first time takes a few minutes."
	@$(INSTALL) --editable '.[text]'
	@touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable '.[evaluate]' --group dev
	@touch $@
