PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install quickstart test test-hub test-gpu lint bench bench-data bench-memory

install: $(INSTALLED)

# torch goes first: DeepSpeed's set-up looks for it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/deepspeed launchers/pretrain.py +experiment=quickstart
	@$(BIN)/python benchmarks/listening.py runs/quickstart data/quickstart
	@for line in "Hi!" "How are you today?" "What is your major?" "Do you like pizza?" "I have to go, bye"; do \
		printf '\nyou> %s\nbot> ' "$$line"; echo "$$line" | $(BIN)/megaplato chat runs/quickstart --seed 1 || exit; \
	done
	@printf '\nTo chat: $(BIN)/megaplato chat runs/quickstart\n'

test: $(INSTALLED)
	$(BIN)/pytest -q -m "not hub"

test-hub: $(INSTALLED)
	$(BIN)/pytest -q -m hub

test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU here.")'
	$(BIN)/pytest -q tests/kernels tests/training/test_gpu.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/training.py $(if $(DATA),"$$DATA")

bench-data: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/preparing.py

bench-memory: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/memory.py
