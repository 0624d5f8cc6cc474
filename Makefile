PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
NATIVE := $(wildcard trajstore/_format/native/*)
CONDA ?= micromamba
CREATE := $(CONDA) create --yes --quiet --override-channels --channel conda-forge
LEROBOT := .venv/lerobot
LEROBOT_V21 := .venv/lerobot-v21
OPENPI := .venv/openpi
RUNS_CAMERAS := $(and $(TRAJSTORE_CAMERA_DATASET),$(filter cameras all,$(or $(ONLY),cameras)))

# A wheel from PyPI may load the system's C++ library first, which can be too old for conda's torch.
pytest_in = LD_PRELOAD=$(abspath $1)/lib/libstdc++.so.6 $1/bin/python -m pytest -q $(TESTS)

.PHONY: demo test test-lerobot test-openpi check docs site fuzz bench figures release $(LEROBOT)
.DELETE_ON_ERROR:

demo: .venv/atari.installed
	$(BIN)/python examples/atari.py

test: .venv/dev.installed
	$(BIN)/python -m pytest -q

test-lerobot: $(LEROBOT)/trajstore.installed $(LEROBOT_V21)/installed
	HF_HUB_OFFLINE=1 TRAJSTORE_LEROBOT_V21_PYTHON=$(abspath $(LEROBOT_V21))/bin/python \
		$(call pytest_in,$(LEROBOT))

test-openpi: $(OPENPI)/trajstore.installed
	$(call pytest_in,$(OPENPI))

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.installed
	$(BIN)/python -m docs.make_api
	$(MAKE) site

site: .venv/dev.installed
	$(BIN)/mkdocs build --strict

fuzz: .venv/dev.installed
	$(BIN)/python -m tests.format.fuzz_compiled $(or $(CASES),200000) $(or $(SEED),0)

bench: .venv/bench.installed $(if $(RUNS_CAMERAS),$(LEROBOT)/trajstore.installed)
	$(BIN)/python -m benchmarks $(ONLY)

figures: .venv/bench.installed $(LEROBOT)/trajstore.installed
	test -d "$$TRAJSTORE_CAMERA_DATASET"
	$(BIN)/python -m benchmarks all >.venv/figures.md
	mv .venv/figures.md docs/figures.md
	cp benchmarks/.data/reading.png docs/images

release:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/release $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml setup.py $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[$*]'
	touch $@

# Other projects' environments. conda-forge has torch, torchvision and torchcodec for the CPU alone,
# with the FFmpeg that they need. Each `installed` lists the packages from before trajstore came.
$(LEROBOT): $(LEROBOT)/installed

$(LEROBOT)/installed: .ci/lerobot.txt
	rm -rf $(@D)
	$(CREATE) --prefix ./$(@D) python=3.12 pip \
		'pytorch=2.10=cpu_generic*' 'torchvision=0.25=cpu*' 'torchcodec=0.10=cpu*'
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(@D)/bin/python -m pip list --format=freeze >$@

# The last LeRobot that reads v2.1, with the `datasets` that it needs. It borrows all else, torch
# included, from the newest LeRobot's environment.
$(LEROBOT_V21)/installed: $(LEROBOT)/installed
	$(LEROBOT)/bin/python -m venv --system-site-packages $(LEROBOT_V21)
	$(LEROBOT_V21)/bin/python -m pip install --quiet --no-deps lerobot==0.3.3 datasets==3.6.0
	touch $@

$(OPENPI)/installed: .ci/openpi.txt
	rm -rf $(@D)
	$(CREATE) --prefix ./$(@D) python=3.11 pip 'pytorch=2.7.1=cpu_generic*' numpy=1.26.4
	$(@D)/bin/python -m pip install --quiet --requirement $<
	$(@D)/bin/python -m pip list --format=freeze >$@

.venv/%/trajstore.installed: .venv/%/installed pyproject.toml setup.py $(NATIVE) .ci/install-beside
	.ci/install-beside $(@D)
	touch $@
