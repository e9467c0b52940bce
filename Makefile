PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(abspath $(VENV))/bin
# pytest leaves out the tests that are marked soak unless it is given another -m.
WITH_SOAK := -m "not stores"

.PHONY: demo test test-all test-cluster test-cluster-flyte2 test-gpu test-stores test-versions lint soak bench image

demo: $(VENV)/.demo
	$(BIN)/pyflyte run examples/digits.py digits

test:
	$(MAKE) test-all ARGS='-m "not slow and not soak and not gpu and not stores" $(ARGS)'

# Many tests wait out a timeout, so more workers than cores is quicker. Every process of every job imports the plugin,
# so it is compiled first, in case Python is set to write no bytecode.
test-all: $(VENV)/.dev
	$(BIN)/python -m compileall -q flytekitplugins
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# It installs nothing, so that it tests this machine's own torch. PYTHON must have the package and pytest.
test-gpu:
	$(PYTHON) -m pytest tests/gpu --confcutdir tests/gpu -m gpu --verbose -rs -W ignore::pytest.PytestConfigWarning $(ARGS)

# PROJECT, DOMAIN and IMAGE are required; docs/flyte-cluster.md has the rest.
test-cluster: $(VENV)/.dev
	$(BIN)/pytest $(WITH_SOAK) tests/flyte1/backend/test_endings.py --verbose --numprocesses $(JOBS) --dist worksteal --timeout 1800 \
		--flyte-project="$(PROJECT)" --flyte-domain="$(DOMAIN)" --flyte-image="$(IMAGE)" $(ARGS)

# CONFIG, the file for `flyte --config`, and IMAGE are required; docs/flyte2.md has the rest.
test-cluster-flyte2: $(VENV)/.dev
	$(BIN)/pytest $(WITH_SOAK) tests/flyte2/test_pods.py --verbose --numprocesses $(JOBS) --dist worksteal --timeout 1800 \
		--flyte2-config="$(CONFIG)" --flyte-image="$(IMAGE)" $(ARGS)

# Each test starts and stops its own server: SeaweedFS for S3, and Azurite. Installing them needs micromamba.
STORES = $(abspath $(VENV))-stores
test-stores: $(VENV)/.dev $(STORES)/bin/azurite-blob
	CI=true PATH="$(STORES)/bin:$$PATH" $(BIN)/pytest --numprocesses 3 --dist worksteal -m "stores or not soak" \
		tests/storage tests/checkpoints/test_model.py $(ARGS)

$(STORES)/bin/azurite-blob:
	micromamba create --yes --quiet --prefix $(STORES) --channel conda-forge seaweedfs nodejs=22
	PATH="$(STORES)/bin:$$PATH" npm install --global --silent --prefix $(STORES) azurite@3

# The oldest and the newest Python, each with the oldest torch, in environments of their own.
VERSIONS ?= 3.10 3.12
VERSION_TESTS = tests/conformance tests/cli/test_run.py tests/runtime/test_scripts.py tests/runtime/rank \
	tests/runtime/failures/test_local.py tests/checkpoints/test_ranks.py tests/checkpoints/test_real_size.py \
	tests/storage tests/test_context.py
# Without torch's record of collectives, which begins with 2.8, that deadlock has no proof.
NEEDS_RECORDER = --deselect "tests/runtime/failures/test_local.py::test_a_rank_failure_is_told_as_its_own[early return]"

# The callbacks' tests, with the oldest and the newest version of each extra, and with Lightning's older name alone.
TRAINERS ?= oldest newest pytorch_lightning
WITH_oldest = torch==2.4.0 "numpy<2" lightning==2.5.0 pytorch-lightning==2.5.0 torchmetrics==1.4.0 \
	transformers==4.50.0 accelerate==1.1.0
WITH_newest = torch==2.13.0 -e ".[lightning,transformers]"
WITH_pytorch_lightning = torch==2.13.0 "pytorch-lightning>=2.5,<2.7"
TRAINER_TESTS = tests/integrations/test_lightning*.py tests/integrations/test_huggingface*.py

# Makes an environment with Python $(1) and the packages $(2). pip would search a quarter of an hour for versions that fit.
define environment
	$(1) -m venv $(VENV)-$*
	$(VENV)-$*/bin/pip install --quiet uv
	$(VENV)-$*/bin/uv pip install --quiet --upgrade --compile-bytecode --python $(VENV)-$*/bin/python -r requirements-versions.txt $(2)
	$(VENV)-$*/bin/python -m compileall -q flytekitplugins
endef

test-versions: $(VERSIONS:%=test-python-%) $(TRAINERS:%=test-trainers-%)

test-python-%:
	$(call environment,python$*,torch==2.4.0 "numpy<2" lightning)
	$(VENV)-$*/bin/pytest --numprocesses 3 --dist worksteal $(VERSION_TESTS) $(NEEDS_RECORDER) $(ARGS)

test-trainers-pytorch_lightning: TRAINER_TESTS = tests/integrations/test_lightning*.py
test-trainers-%:
	$(call environment,$(PYTHON),$(WITH_$*))
	TRAINER_SETUPS=20 $(VENV)-$*/bin/pytest --numprocesses 3 --dist worksteal $(TRAINER_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It also records anew what torchrun does with the cases of tests/conformance. Commit the file if it has changed.
soak: $(VENV)/.dev
	$(BIN)/python -m tests.conformance.record
	$(BIN)/pytest --numprocesses 2 tests/conformance
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m soak
	SOAK_FAULTS=1000 SOAK_LAUNCHES=200 $(BIN)/pytest $(WITH_SOAK) --numprocesses 3 tests/runtime/failures/test_chaos.py -k "not healthy"
	SOAK_HEALTHY_RUNS=50 SOAK_LONGEST_PAUSE=60 $(BIN)/pytest $(WITH_SOAK) --numprocesses 10 tests/runtime/failures/test_chaos.py -k healthy
	SOAK_HOST_KILLS=8 $(BIN)/pytest $(WITH_SOAK) tests/checkpoints/test_on_hosts.py -k killed_during_an_upload
	SIMULATED_JOBS=10000 $(BIN)/pytest $(WITH_SOAK) --numprocesses 2 -rP --show-capture=stdout tests/runtime/test_simulation.py
	RANDOM_STATES=500 $(BIN)/pytest $(WITH_SOAK) tests/checkpoints/test_exactness.py -k random_state
	TRAINER_SETUPS=100 $(BIN)/pytest --numprocesses 3 --dist worksteal tests/integrations -k random_set_up
	MODEL_SEQUENCES=10000 MODEL_S3_SEQUENCES=40 $(BIN)/pytest $(WITH_SOAK) --numprocesses 2 tests/checkpoints/test_model.py

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

image:
	scripts/image.sh

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

$(VENV)/.demo: setup.py requirements-demo.txt constraints-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r requirements-demo.txt
	touch $@

$(VENV)/.dev: $(VENV)/.demo requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
# Only for AWS's torchrun driver. Its dependencies would hold protobuf and TensorFlow back.
	$(BIN)/pip install --quiet --no-deps sagemaker-train==1.27.0
	touch $@
