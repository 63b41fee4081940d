PYTHON ?= python3
VENV ?= .venv
TORCH_INDEX ?=

BIN := $(VENV)/bin
INSTALL := $(PYTHON) scripts/install.py $(VENV) --torch-index "$(TORCH_INDEX)"
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard devices/cpu/native/*)
# mypy and import-linter cannot follow an editable install, so they get the package as a folder of links.
LINKS := build/links
FOLDERS := cli configs core devices engine frontend inputs launch models runners
# The install leaves byte-compiling to the first import. Without that, each of the tests' processes would compile torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install wheel demo test test-full test-sweep test-device test-neon bench gpu-report gpu-wheels lint format docs clean

install:
	@$(INSTALL)
	@touch $(VENV)/.installed
	@$(BIN)/vlm devices
	@echo; echo "Activate it with: source $(BIN)/activate"

$(VENV)/.installed: $(BUILD_INPUTS)
	@$(MAKE) --no-print-directory install

$(VENV)/.developing: $(BUILD_INPUTS)
	@$(INSTALL) --dev
	@touch $(VENV)/.installed $@

wheel: $(VENV)/.installed
	REQUIRE_KERNELS=1 $(BIN)/uv build --quiet --wheel --no-build-isolation --python $(BIN)/python
	@ls dist/*.whl

demo: $(VENV)/.installed
	$(BIN)/vlm generate "Describe this photo in one sentence." --image inputs/photos/cat.jpg --detail low

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# FastChat's pins are not ours, so it gets an environment of its own. So do the agent libraries.
build/fastchat/.installed:
	$(PYTHON) -m venv build/fastchat
	build/fastchat/bin/pip install --quiet fschat==0.2.36 pydantic-settings tiktoken
	@touch $@

build/clients/.installed:
	npm install --silent --prefix build/clients @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358
	@touch $@

build/agents/.installed:
	$(PYTHON) -m venv build/agents
	build/agents/bin/pip install --quiet 'pydantic-ai-slim[openai]==2.84.0' langchain==1.7.1 langchain-openai==1.8.11
	@touch $@

# PyPI's torchvision needs PyPI's own build of torch, whatever the main environment has.
build/sweep/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv build/sweep
	grep -v '^torch==\|^triton==' constraints.txt > build/sweep/constraints.txt
	build/sweep/bin/pip install --quiet -c build/sweep/constraints.txt -e '.[parquet,dev]' torch==2.14.1 torchvision==0.29.1 \
		sentence-transformers bitsandbytes
	@touch $@

test-full: test-sweep $(VENV)/.developing build/fastchat/.installed build/agents/.installed build/clients/.installed
	$(BIN)/pytest -m full $(TESTS)

test-sweep: build/sweep/.installed
	build/sweep/bin/pytest -m sweep

test-device: $(VENV)/.developing
	@test -n "$(DEVICE)" || { echo "Name one: make test-device DEVICE=cuda:0"; exit 2; }
	TEST_DEVICE=$(DEVICE) $(BIN)/pytest tests/devices/test_accelerators.py

test-neon: $(VENV)/.developing
	$(BIN)/pytest -m neon

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/report.py $(PEERS)

# It installs nothing from a network: without .venv, it runs on the torch that $(PYTHON) has.
gpu-report:
	$(if $(wildcard $(VENV)/.developing),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_report $(REPORT)

# What a usual PyTorch image lacks or has too old, for a machine with no network.
GPU_PYTHON ?= 3.12
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet -c constraints.txt -d build/wheels --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach tag,2014 _2_17 _2_27 _2_28 _2_31,--platform manylinux$(tag)_x86_64) \
		fastapi filetype greenlet httpx httpx-sse jsonschema llguidance msgspec pi-heif python-multipart transformers typer uvicorn
	rm build/wheels/numpy-* build/wheels/pillow-*

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf $(LINKS) && mkdir -p $(LINKS)/vlm
	@for path in api/*.py $(FOLDERS); do ln -s ../../../$$path $(LINKS)/vlm/; done
	MYPYPATH=$(LINKS) $(BIN)/mypy -p vlm
	$(BIN)/mypy scripts/install.py
	PYTHONPATH=$(LINKS) $(BIN)/lint-imports --no-cache --no-logo

format: $(VENV)/.developing
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: $(VENV)/.installed
	$(BIN)/python scripts/flag_reference.py > docs/flags.md
	$(BIN)/python scripts/model_table.py

clean:
	rm -rf build dist *.egg-info devices/cpu/*.so $(VENV)
