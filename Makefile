PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
CONDA ?= micromamba
LEROBOT := .venv/lerobot
RUNS_CAMERAS := $(and $(TRAJSTORE_CAMERA_DATASET),$(filter cameras,$(or $(ONLY),cameras)))

.PHONY: demo test test-lerobot check docs fuzz bench release $(LEROBOT)

demo: .venv/atari.installed
	$(BIN)/python examples/atari.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -q

test-lerobot: .venv/dev.installed $(LEROBOT)
	TRAJSTORE_LEROBOT_PYTHON=$(abspath $(LEROBOT))/bin/python $(BIN)/python -m pytest -q tests/convert/exporting

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.installed
	$(BIN)/python -m docs.make_api

fuzz: .venv/dev.installed
	$(BIN)/python -m tests.format.fuzz_compiled $(or $(CASES),200000) $(or $(SEED),0)

bench: .venv/bench.installed $(if $(RUNS_CAMERAS),$(LEROBOT))
	$(BIN)/python -m benchmarks $(ONLY)

release:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/release $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml setup.py $(wildcard trajstore/_format/native/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@

# LeRobot pins versions that trajstore cannot share. conda-forge has torch, torchvision and torchcodec
# for the CPU alone, with the FFmpeg that they need. Of the rest, only what datasets use is installed.
$(LEROBOT): $(LEROBOT)/installed

$(LEROBOT)/installed:
	$(CONDA) create --yes --quiet --prefix ./$(LEROBOT) --override-channels --channel conda-forge \
		python=3.11 pip 'pytorch=2.10=cpu_generic*' 'torchvision=0.25=cpu*' 'torchcodec=0.10=cpu*'
	$(LEROBOT)/bin/python -m pip install --quiet \
		'accelerate>=1.10,<2' 'av>=15,<16' 'datasets>=4,<5' 'huggingface-hub>=0.34.2,<0.36'
	$(LEROBOT)/bin/python -m pip install --quiet --no-deps lerobot==0.4.4
	touch $@
