PYTHON ?= $(or $(shell for p in python3 python3.13 python3.12 python3.11 python; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done), \
	$(error Python 3.11 or newer was not found; name it with PYTHON=/path/to/python))
BIN := .venv/bin
# Each worker has one core, so a thread that spins would take the other's.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SOURCES := pyproject.toml constraints.txt $(wildcard src/manymodal/backends/cpu/csrc/*)

.PHONY: run test test-slow test-cuda gpu-check test-asan test-vllm lint bench peers

run: .venv/installed
	$(BIN)/manymodal serve $(or $(MODEL),--config configs/default.yaml) $(ARGS)

test: .venv/installed-dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

# Needs no GPU. It tries the image's Triton, and then what gpu-check may find on a host.
test-cuda: .venv/installed-dev .venv-bare/installed
	TRITON_INTERPRET=1 $(PYTEST) --dist load tests/cuda/served
	$(BIN)/python -m tests.cuda.shards tests/cuda/compiled
	PYTHONPATH=src .venv-bare/bin/python -m tests.cuda.shards tests/cuda/compiled/test_compiles.py -k 'sm_90 and (Qwen2-VL or V2-Lite or CogAgent or delta_net or sampling or outside)'
	TRITON_INTERPRET=1 $(MAKE) gpu-check PYTHON=.venv-bare/bin/python

# Installs nothing, so PYTHON must have torch, Triton, transformers and pytest.
gpu-check: export PYTHONPATH := src
gpu-check:
	$(PYTHON) -m tests.cuda.shards tests/cuda/bare
	$(PYTHON) -m bench.gpu $(ARGS)

test-asan: .venv/installed-dev
	$(BIN)/python -m tests.backends.under_asan $(ARGS)

test-vllm: .venv-vllm/installed
	VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo .venv-vllm/vllm/bin/pytest tests/on_vllm $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m bench $(ARGS)

peers: .venv/installed
	bench/install-peers.sh $(BIN)/python $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch .venv/installed $@

# The least that gpu-check needs, at the oldest releases, but for torch, which is borrowed.
.venv-bare/installed: | .venv/installed
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --no-compile triton==3.6.0 transformers==5.17.0 pytest sympy networkx jinja2
	$(@D)/bin/pip uninstall -y pydantic
	ln -s $(CURDIR)/.venv/lib/*/site-packages/torch* $(@D)/lib/*/site-packages
	touch $@

# vLLM pins its own torch and transformers. Without a GPU it takes the community's CPU build. Its Qwen2-VL
# imports torchvision, which loads beside a CPU torch only if it does not register its compiled operators.
.venv-vllm/installed: $(SOURCES)
	if command -v nvidia-smi; then $(PYTHON) -m venv $(@D)/vllm && $(@D)/vllm/bin/pip install '.[vllm]'; \
	else BENCH_PEERS=$(@D) bench/install-peers.sh $(PYTHON) vllm \
		&& $(@D)/vllm/bin/pip install --no-deps torchvision==0.28.0 \
		&& for f in $(@D)/vllm/lib/*/site-packages/torchvision/_meta_registrations.py; do : >$$f; done; fi
	$(@D)/vllm/bin/pip install -e . hypothesis jsonschema openai pytest pytest-timeout
	touch $@
