PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint

demo: $(VENV)/installed
	$(BIN)/torchrun --standalone --nproc-per-node $$($(BIN)/python -c \
		"import torch; n = torch.cuda.device_count(); print(n if n > 1 else 4)") examples/finetune.py

test: $(VENV)/installed
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist worksteal

test-gpu: $(VENV)/installed
	$(BIN)/python -m pytest -m gpu

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
