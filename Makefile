# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
ARGS ?=

.PHONY: demo test lint bench paper gpu test-libraries test-install notebooks

demo: .venv-demo/ready
	.venv-demo/bin/python -m examples.quickstart

test: .venv/ready
	.venv/bin/pytest -n 2 --dist worksteal $(ARGS)
	.venv/bin/pytest -n 2 --dist worksteal tests/devices --device simulated

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

notebooks: .venv/ready
	.venv/bin/jupyter execute --inplace notebooks/*.ipynb

# Builds the wheel and the sdist, installs each and a clone into new environments, and runs the README's example there.
test-install: .venv/ready
	.venv/bin/pytest tests/installing.py

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

paper: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.paper $(ARGS)

# Other people's modules, unchanged.
test-libraries: .venv-libraries/ready
	.venv-libraries/bin/pytest -n 2 --dist worksteal tests/libraries $(ARGS)

gpu: .venv-bench/ready
	.venv-bench/bin/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device'"
	.venv-bench/bin/pytest tests/devices --device cuda
	.venv-bench/bin/python -m benchmarks --device cuda $(ARGS)

.venv-demo/ready: PACKAGES = -e '.[demo]'
.venv/ready: PACKAGES = -e '.[dev]'
.venv-libraries/ready: PACKAGES = -e '.[libraries]'
.venv-bench/ready: PACKAGES = -e '.[test,bench]'

%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
