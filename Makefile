PYTHON ?= python3
DEVICE ?= npu
BIN := .venv/bin
READY := .venv/.installed

.PHONY: run test quick lint selfcheck seeds legal-compilers legal-kernels reach mechanical planned culprits models audits versions wheels bench

run: $(READY)
	$(BIN)/pytest --device=$(DEVICE)

test: lint
	.ci/install-browser
	.ci/install-compiler $(BIN)/python
	$(BIN)/pytest -n 2 --dist=worksteal tests

# The tests that start few processes. It takes about a minute.
QUICK := tests/engine tests/gate tests/oracles tests/reports --ignore=tests/reports/browser
quick: lint
	$(BIN)/pytest -q -n 2 --dist=worksteal $(QUICK)

# Every fault, each on its own suite or ops. About twenty minutes.
selfcheck: $(READY)
	$(BIN)/conformance selfcheck

# No clean emulator and no legal variant may fail, whatever the seed. Takes `make -j2`.
# For every op: make -j2 seeds DEVICES=legal OPTIONS='--suite=all --level=smoke'
SEEDS := 0 1 2 3 4 5 6 7 8 9
DEVICES := npu cuda ipu legal
SWEEP := $(foreach seed,$(SEEDS),$(foreach device,$(DEVICES),seed-$(device)-$(seed)))
# Of two variants of one kernel, the later decides, so odd seeds take them in the other order.
ODD := %1 %3 %5 %7 %9
LEGAL = $(shell $(BIN)/conformance selfcheck --list | grep -o '^legal-[^ ]*' $(if $(filter $(ODD),$*),| tac))
seeds: $(SWEEP)
# Nor may the legal compilers, on generated programs. Takes `make -j2`.
legal-compilers:
	$(MAKE) seeds DEVICES=legal SEEDS='0 1 2 3 4' OPTIONS='--suite=programs --compile=emulator'
# Nor may the correct kernels of each contract. Takes `make -j2`.
legal-kernels:
	$(MAKE) seeds DEVICES=cpu SEEDS='0 1 2' OPTIONS=benchmarks/kernel_suite
seed-%: $(READY)
	$(BIN)/pytest -q $(OPTIONS) --emulate=always --seed=$(lastword $(subst -, ,$*)) --report-dir=build/$@ \
		$(if $(filter legal-%,$*),--device=npu $(LEGAL:%=--fault=%),--device=$(firstword $(subst -, ,$*)))

# Runs every suite, and lists what each kernel never got in build/reach/holes.txt.
reach: $(READY)
	$(BIN)/python benchmarks/reach.py

# Makes 200 random faults from that record, and reports the share that the suites catch.
mechanical: reach
	$(BIN)/python benchmarks/mechanical.py

# Counts the pairs and the triples that the plans really cover.
planned: $(READY)
	$(BIN)/python benchmarks/planned.py

# Plants faults in suites and in programs, and reports how often the culprits are their kernels.
culprits: $(READY)
	$(BIN)/python benchmarks/culprits.py

# These two need `transformers`. The first records the workloads of `--suite=models` again.
MODELS := gpt2 llama bert resnet-50 vit whisper
models: $(MODELS:%=model-%)
model-%: .venv/.transformers
	$(BIN)/conformance record --output=suites/models/$*.json examples/models/from_config.py $*

# Audits three pretrained models, which it downloads: clean, legal, and with each fault.
# Then it audits whole stacks: compiled, sharded and served.
audits: .venv/.transformers
	$(BIN)/python benchmarks/audit_rates.py
	$(BIN)/python benchmarks/audit_stacks.py

.venv/.transformers: $(READY)
	$(BIN)/pip install --quiet transformers
	touch $@

# Installs the harness beside each of these torches and numpys, from conda-forge, checks that pip
# has changed neither, and runs every suite on the CPU. It needs micromamba.
# Each is TORCH+NUMPY+PYTHON.
VERSIONS := 2.7.1+1.26+3.10 2.9.1+2+3.11 2.14.1+2+3.13
versions: $(VERSIONS:%=version-%)
version-%:
	.ci/try-version $(subst +, ,$*)

# A folder of wheels for a machine with no network. It holds no torch and no numpy.
PYTHON_VERSION ?= 3.11
MACHINE ?= x86_64
WHEELS ?= build/wheels
PLATFORMS ?= $(foreach glibc,2_28 2_27 2_24 2_17,manylinux_$(glibc)_$(MACHINE)) manylinux2014_$(MACHINE)
wheels:
	rm -rf build/lib
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) .
	# pip reads markers for the Python that runs it, so what only Python 3.10 needs is named too.
	$(PYTHON) -m pip download --quiet --only-binary=:all: --python-version $(PYTHON_VERSION) \
		$(PLATFORMS:%=--platform %) --dest $(WHEELS) $(WHEELS)/device_conformance-*.whl \
		exceptiongroup typing_extensions
	rm -f $(WHEELS)/numpy-*.whl
	@echo "Copy $(WHEELS), and there: python -m pip install --no-index --find-links FOLDER device-conformance"

# About fifty minutes, on an idle machine. It runs every benchmark, and fails if any misses a target.
BENCHMARKS ?= accuracy audit serving starting check every_op opinfo scale suites report merge budget
bench: .venv/.transformers
	@for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || missed="$$missed $$name"; done; \
		test -z "$$missed" || { echo "These benchmarks missed a target:$$missed"; exit 1; }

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
