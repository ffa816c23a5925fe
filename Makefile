# make serve MODEL=path/or/hub-name ARGS="--max-model-len 2048"; make test ARGS="-k triton"; make bench ARGS=...
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/.installed
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install serve lint test bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml build/constraints.txt build/install.sh backend/halimede/serving/triton/programs.py
	build/install.sh
	touch $@

serve: $(INSTALLED)
	$(BIN)/halimede serve $(MODEL) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(ARGS)

bench: $(INSTALLED)
	$(BIN)/halimede bench --compare $(ARGS)
