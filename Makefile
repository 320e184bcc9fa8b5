PYTHON ?= python3
BIN := .venv/bin

# The other checks make their environments afresh, here.
ENVS ?= build/envs
OLDEST_PYTHON ?= python3.11
TORCH_TESTS := tests/augment/ops tests/hooks tests/pytorch tests/loading/test_loader.py tests/cache/test_decoders.py \
	$(patsubst %,--ignore-glob='*/test_%*.py',albumentations detection devices explain instance_masks recipes)

.PHONY: demo test test-core test-oldest test-oldest-core test-oldest-torch test-conda package notebooks faults lint bench

demo: .venv/.core
	$(BIN)/fastimg demo

test: .venv/.test
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

# With no extra installed. For another Python: make test-core PYTHON=python3.15
test-core:
	$(PYTHON) -m venv --clear $(ENVS)/core
	$(ENVS)/core/bin/pip install -q --only-binary :all: -e . pytest
	$(ENVS)/core/bin/pytest -q --skip-absent $(ARGS)

test-oldest: test-oldest-core test-oldest-torch

# $(call oldest,NAME,EXTRAS,PACKAGES): an environment in which each ">=" of pyproject.toml is "==".
define oldest
$(OLDEST_PYTHON) -m venv --clear $(ENVS)/$1
$(ENVS)/$1/bin/pip install -q uv
grep -oE '[A-Za-z_-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(ENVS)/$1/oldest.txt
$(ENVS)/$1/bin/uv pip install -q -p $(ENVS)/$1 -c $(ENVS)/$1/oldest.txt -e ".[$2]" pytest $3
endef
SERVERS := hub,remote,dask

test-oldest-core:
	$(call oldest,oldest-core,$(SERVERS),psutil "moto[s3]" flask flask-cors)
	$(ENVS)/oldest-core/bin/pytest -q --skip-absent $(ARGS)

# Downloads several GB.
test-oldest-torch:
	$(call oldest,oldest-torch,torch,timm opencv-python-headless albumentations datasets webdataset)
	$(ENVS)/oldest-torch/bin/pytest -q $(TORCH_TESTS) $(ARGS)

# conda's Python lacks os.memfd_create, on which workers rely. make test-conda PYTHON=$CONDA_PREFIX/bin/python
test-conda:
	$(PYTHON) -m venv --clear $(ENVS)/conda
	$(ENVS)/conda/bin/pip install -q -c constraints.txt -e ".[torch]" pytest psutil
	$(ENVS)/conda/bin/pytest -q tests/hooks/test_workers.py tests/loading/test_memory.py $(ARGS)

package:
	$(PYTHON) scripts/check_package.py $(ARGS)

notebooks: .venv/.test
	$(BIN)/python notebooks/run.py

faults: .venv/.test
	FASTIMG_ALL_FAULTS=1 $(BIN)/pytest -q -n auto tests/conversion/test_crashes.py tests/cache/test_file_cache.py

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.test
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[test]"
	touch $@
