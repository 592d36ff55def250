PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Two tests at a time, on a thread each: they are too small to keep two cores busy.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
SIDE_BY_SIDE := --numprocesses 2

.PHONY: install quickstart lint test test-parallel test-browser test-hub test-slurm test-install test-gpu
.PHONY: bench bench-serve bench-finetune bench-quality bench-data bench-exports bench-memory bench-scale bench-gpu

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

# The order of imports depends on where other files lie, which ruff's cache does not notice.
lint: $(INSTALLED)
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/hadolint Dockerfile

test: $(INSTALLED)
	$(PYTEST) $(SIDE_BY_SIDE) -m "not (parallel or browser or hub or slurm or install or gpu)"

test-parallel: $(INSTALLED)
	$(PYTEST) $(SIDE_BY_SIDE) -m parallel

# It needs Chromium, and installs Debian's if it is root and there is none on the path.
test-browser: $(INSTALLED)
	command -v chromium || command -v chromium-browser || command -v google-chrome || \
		(apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium >/dev/null)
	$(PYTEST) -m browser tests/serving

# Exports are tried in real Ollama and llama.cpp, if they are on the path or micromamba can install them. Each has a
# folder of its own: Ollama 0.24 crashes beside llama.cpp's libraries.
test-hub: $(INSTALLED)
	test -d .venv/ollama || ! command -v micromamba || micromamba create -qy -p $(CURDIR)/.venv/ollama -c conda-forge 'ollama=*=cpu*'
	test -d .venv/llama.cpp || ! command -v micromamba || micromamba create -qy -p $(CURDIR)/.venv/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'
	$(PYTEST) $(SIDE_BY_SIDE) --dist loadgroup -m hub

test-slurm: $(INSTALLED)
	tests/cluster/run env $(PYTEST) -m slurm tests/cluster

test-install: $(INSTALLED)
	$(PYTEST) -m install tests/release

# Most of its time goes to starting and compiling, so many tests share the GPU.
test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no GPU here.")'
	$(PYTEST) --numprocesses logical --maxprocesses 16 --dist load --maxschedchunk 1 -m "not hub" \
		tests/training/test_gpu.py tests/kernels --ignore tests/kernels/test_compilation.py tests/model/test_wrapped_backbone.py \
		tests/inference/test_decoding.py tests/inference/test_streaming.py tests/inference/test_wrapped.py

bench: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/training.py $(if $(DATA),"$$DATA")

bench-serve: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt 'transformers[serving]'
	$(BIN)/python benchmarks/serving.py

bench-finetune: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/finetuning.py $(if $(DATA),"$$DATA") $(if $(VALID),"$$VALID")
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/dpo.py $(if $(PAIRS),"$$PAIRS")

bench-quality: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/quality.py benchmarks/data/friends.txt \
		benchmarks/data/friends_unseen.txt --target-speaker Mira

bench-data: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/preparing.py

bench-exports: $(INSTALLED)
	$(BIN)/python benchmarks/exports.py

bench-memory: $(INSTALLED)
	DS_ACCELERATOR=cpu $(BIN)/python benchmarks/memory.py $(PARTS)

bench-scale: $(INSTALLED)
	$(BIN)/python benchmarks/scale.py $(if $(DATA),"$$DATA")

bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py $(PARTS)
