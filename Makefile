PYTHON ?= python3
PYTHON312 ?= python3.12
MINUTES ?= 15
BIN := .venv/bin

.PHONY: demo test test-buckets fuzz lint docs benchmarks peers clean

demo: .venv/core
	$(BIN)/python examples/demo.py

test: .venv/test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-buckets: .venv/test .venv-servers/ready
	DZ_TEST_SERVERS=$(CURDIR)/.venv-servers $(BIN)/python -m pytest -n 2 --dist loadfile tests/services $(ARGS)

fuzz: .venv/test
	$(BIN)/python -m tests.fuzz --minutes $(MINUTES)

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv-docs/ready
	.venv-docs/bin/mkdocs build --strict

benchmarks: .venv/test
	for name in build tables clicks lists photos joins series arrays steps csv bounds loader trainers cloud simulation gpu; do $(BIN)/python -m benchmarks.$$name || exit 1; done

peers: .venv/test .venv-peers/ready .venv-annbatch/ready .venv-mosaic/ready
	$(BIN)/python -m benchmarks.peers

clean:
	rm -rf .venv .venv-*

.venv/core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/test: pyproject.toml requirements-test.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-test.txt
	@# Only its schemas are read, to validate the Kubernetes manifest.
	$(BIN)/pip install --quiet --no-deps dask-kubernetes==2026.3.0
	touch $@ .venv/core

.venv-servers/ready: tests/services/install.sh
	tests/services/install.sh .venv-servers
	touch $@

.venv-docs/ready: requirements-docs.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet -r $<
	touch $@

.venv-peers/ready: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet -r $<
	touch $@

.venv-annbatch/ready:
	$(PYTHON312) -m venv .venv-annbatch
	.venv-annbatch/bin/pip install --quiet annbatch psutil pyarrow zarrs
	touch $@

# It holds NumPy and transformers to older releases than the other peers take.
.venv-mosaic/ready:
	$(PYTHON) -m venv .venv-mosaic
	.venv-mosaic/bin/pip install --quiet mosaicml-streaming psutil pyarrow
	touch $@
