PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
VLLM_COMMAND := env VLLM_CPU_KVCACHE_SPACE=2 VLLM_CPU_OMP_THREADS_BIND=0-1 VLLM_HOST_IP=127.0.0.1 \
	$(CURDIR)/.venv-vllm/bin/vllm serve --enforce-eager --max-model-len 2048 $(shell grep -qs bf16 /proc/cpuinfo || echo --dtype float32)

# Compiling all that pip installs takes a minute and a half, so only what gets imported is compiled.
unexport PYTHONDONTWRITEBYTECODE
WARM_UP := $(BIN)/python -W ignore -c
MODELS := prmflow.training.rank, prmflow.hardware.int8
TOOLS := prmflow.flows.retrain, prefect.server.api.server, mlflow.store.tracking.sqlalchemy_store, dvc.cli.parser, \
	dvc.repo.reproduce

# Each file stays on one worker, so that its fixtures are built once. tests/conftest.py orders the files.
BY_FILE := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# A test that hangs fails with its stack, long before CI runs out of time.
PYTEST := $(BIN)/pytest -o faulthandler_timeout=900 -o faulthandler_exit_on_timeout=true

.PHONY: demo test test-flows test-operations test-presets test-trainers test-vllm lint install generated peers

demo: install  ## The whole flow in this checkout, with real models
	$(BIN)/prmflow run

test: install
	$(PYTEST) -m "not flows and not operations and not presets and not vllm" $(BY_FILE)

test-flows: install  ## Retraining, rollback, a killed run, and a workspace of each release
	$(PYTEST) -m flows $(BY_FILE)

test-presets: install  ## Each preset, scaled down, through `dvc repro`
	$(PYTEST) -m presets --numprocesses 2 --dist worksteal

test-trainers: install .venv-trainers/.installed  ## The current TRL, verl and OpenRLHF call prmflow
	PYTHONPATH=$(CURDIR)/.venv-trainers $(BIN)/pytest tests/trainers tests/serving -k "trl or test_verl.py or test_openrlhf.py"

test-operations: install .services/.installed .venv-vllm/.installed  ## Schedules, promotion, serving and crashes
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 PRMFLOW_TEST_VLLM="$(VLLM_COMMAND)" \
		PATH="$(CURDIR)/.services/bin:$$PATH" $(BIN)/pytest -m operations --numprocesses 2 --dist loadfile

test-vllm: install .venv-vllm/.installed  ## Against a real vLLM server on the CPU
	PRMFLOW_TEST_VLLM="$(VLLM_COMMAND)" $(BIN)/pytest -m vllm

benchmark-%: peers  ## benchmarks/NAME.py, as in `make benchmark-scoring ARGS="--device cuda"`
	@test -f benchmarks/$*.py || { echo "There is no benchmarks/$*.py. docs/performance.md lists the benchmarks."; exit 2; }
	@PRMFLOW_TEST_VLLM="$(VLLM_COMMAND)" $(BIN)/python benchmarks/$*.py $(ARGS)

benchmark-annotation benchmark-sampling benchmark-search benchmark-serving: .venv-vllm/.installed

benchmark-forward benchmark-sampling: .venv/.runtimes

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: install  ## dvc.yaml, params.yaml and docs/parameters.md, from the code
	$(BIN)/python -m tools.generate

install: .venv/.installed

peers: .venv/.peers

# torch goes first, so that DeepSpeed's build finds it and no other package picks a build of its own.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) torch==2.13.0
	$(PIP_INSTALL) --editable ".[dev]"
	$(WARM_UP) "import $(MODELS)" > /dev/null & $(WARM_UP) "import $(TOOLS)" && wait $$!
	touch $@

.venv/.peers: .venv/.installed
	$(PIP_INSTALL) --editable ".[peers]"
	touch $@

# llama.cpp is compiled for this processor, which takes minutes.
.venv/.runtimes: .venv/.installed
	CMAKE_ARGS=-DGGML_NATIVE=ON $(PIP_INSTALL) --no-binary llama-cpp-python --editable ".[runtimes]"
	touch $@

.venv-vllm/.installed: .ci/install-vllm
	PYTHON=$(PYTHON) .ci/install-vllm .venv-vllm
	touch $@

# A layer over .venv, whose TRL is older. The trainers' own requirements need a GPU, and contradict each other.
.venv-trainers/.installed: .ci/trainers.txt | .venv/.installed
	rm -rf .venv-trainers
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target .venv-trainers --requirement $<
	touch $@

.services/.installed: .venv/.installed
	@command -v micromamba > /dev/null || { echo "These tests take their servers from conda-forge: install micromamba."; exit 1; }
	test -d .services || micromamba create --yes --quiet --prefix $(CURDIR)/.services --override-channels \
		--channel conda-forge postgresql minio-server bubblewrap
	$(PIP_INSTALL) --editable ".[postgres,s3]"
	touch $@
