PYTHON ?= python3
DEVICE ?= npu
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test lint selfcheck seeds bench

run: $(READY)
	$(BIN)/pytest --device=$(DEVICE)

test: lint
	.ci/install-browser
	$(BIN)/pytest -n 2 --dist=worksteal tests

# Every fault, each on its own suite or ops. About ten minutes.
selfcheck: $(READY)
	$(BIN)/conformance selfcheck

# No clean emulator and no legal variant may fail, whatever the seed. Takes `make -j2`.
# For every op: make -j2 seeds DEVICES=legal OPTIONS='--suite=all --level=smoke'
SEEDS := 0 1 2 3 4 5 6 7 8 9
DEVICES := npu cuda ipu legal
SWEEP := $(foreach seed,$(SEEDS),$(foreach device,$(DEVICES),seed-$(device)-$(seed)))
LEGAL = $(shell $(BIN)/conformance selfcheck --list | grep -o '^legal-[^ ]*')
seeds: $(SWEEP)
seed-%: $(READY)
	$(BIN)/pytest -q $(OPTIONS) --emulate=always --seed=$(lastword $(subst -, ,$*)) --report-dir=build/$@ \
		$(if $(filter legal-%,$*),--device=npu $(LEGAL:%=--fault=%),--device=$(firstword $(subst -, ,$*)))

# About twenty minutes, on an idle machine.
BENCHMARKS ?= starting check opinfo scale suites merge report
bench: $(READY)
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

# mypy and import-linter cannot follow `package-dir`, so they read a copy laid out as installed.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint
	cp -rp conformance build/lint && cp -rp devices reports suites build/lint/conformance
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p conformance
	cd build/lint && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache

$(READY): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	@echo "Installing torch and the harness into .venv. This takes a few minutes."
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
