PYTHON ?= python3
DEVICE ?= npu
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test lint

run: $(READY)
	$(BIN)/pytest --device=$(DEVICE)

test: lint
	$(BIN)/pytest -n 2 tests

# mypy and import-linter cannot follow `package-dir`, so they read a copy laid out as installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -rp conformance build/lint && cp -rp devices reports suites build/lint/conformance
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p conformance
	cd build/lint && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

$(READY): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
