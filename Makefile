# make serve MODEL=path/or/hub-name ARGS="--max-model-len 2048"; make test ARGS="-k triton"; make bench ARGS=...
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
# The core, from the schema to the kernels, with no Triton and no rank processes.
QUICK := $(addprefix tests/,config engine protocol processing llm fuzz models/test_weights.py models/test_loading.py \
	runner/test_queued.py serving/gateway/test_faults.py measure/test_datasets.py packaging/test_names.py)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: gpu-check gpu-wheels install serve docs lint prepare check test test-all bench soak

install: $(INSTALLED)

$(INSTALLED): pyproject.toml build/constraints.txt build/install.sh backend/halimede/serving/triton/programs.py
	build/install.sh
	touch $@

serve: $(INSTALLED)
	$(BIN)/halimede serve $(MODEL) $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python build/reference.py
	$(BIN)/python build/performance.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(PYTEST) -m "not long" $(QUICK) $(ARGS)

# While the linters take one core, the other compiles the usual kernels, which all the tests then share.
prepare: $(INSTALLED)
	build/system.sh
	-$(BIN)/halimede generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt Hello --max-new-tokens 2 --threads 1 >/dev/null

test: $(INSTALLED)
	$(MAKE) --no-print-directory -j 2 lint prepare
	$(PYTEST) -m "not long" $(ARGS)

test-all: $(INSTALLED)
	$(MAKE) --no-print-directory -j 2 lint prepare
	$(BIN)/python -m pip install --quiet --constraint build/constraints.txt --editable '.[dev-all]'
	$(BIN)/python -m pip install --quiet --no-deps speculators hs-connectors pydantic-settings python-dotenv # it wants numpy 2
	$(PYTEST) $(ARGS)

bench: $(INSTALLED)
	$(BIN)/halimede bench --compare $(ARGS)

# What gpu-check needs beside a GPU machine's own torch, triton, transformers and numpy.
GPU_PYTHON ?= 3.12
gpu-wheels:
	python3 -m pip download --quiet --dest $(or $(WHEELS),wheels) --only-binary :all: --python-version $(GPU_PYTHON) \
		--platform manylinux2014_$(shell uname -m) filelock loguru msgspec psutil pydantic llguidance pillow pytest pytest-xdist
	python3 -m pip download --quiet --dest $(or $(WHEELS),wheels) --no-deps peft accelerate

# It installs nothing, so that it runs offline: without .venv it takes the machine's own Python, and unpacks WHEELS.
gpu-check:
	@unpacked=$$(mktemp -d) && trap 'rm -rf "$$unpacked"' EXIT && \
	$(if $(WHEELS),for wheel in "$(WHEELS)"/*.whl; do python3 -m zipfile -e "$$wheel" "$$unpacked" || exit; done &&) \
	PYTHONPATH="$(CURDIR)/backend:$$unpacked$${PYTHONPATH:+:$$PYTHONPATH}" \
		python3 -m halimede.measure.gpu_check $(if $(filter-out 0,$(INTERPRET)),--interpret) $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak $(MODEL) $(ARGS)
