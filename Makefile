PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
export PATH := $(PATH):$(CURDIR)/.tools/bin:/usr/sbin

.PHONY: run install images test lint slow-checks benchmark-tools

run: install  # Flags go in ARGS, as in: make run ARGS="--port 8001"
	@exec $(BIN)/denoised serve $(ARGS)

install: .venv/.runtime
	@scripts/provide redis-server redis-server

images:  # TORCH_INDEX_URL=... chooses the build of torch, and BUILDER=docker or buildah the builder.
	@scripts/build-images $(BUILDER)

test: install .venv/.dev
	@scripts/provide docker-compose docker-compose
	@for program in chromium nginx g++ openssl curl; do scripts/provide $$program || exit; done
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

slow-checks: install .venv/.dev
	@scripts/provide docker-compose docker-compose
	$(BIN)/pytest tests/check_*.py

benchmark-tools: install .venv/.dev
	$(INSTALL) --group benchmarks

.venv/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	@echo "Installing into .venv; torch is large, so the first time takes a few minutes."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet 'pip>=25.1'
	@$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) --editable '.[evaluate]' --group dev
	@touch $@
