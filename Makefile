PYTHON ?= python3
VENV ?= .venv
ENGINE ?= local
# Arguments for a demo or a benchmark, such as ARGS="train.steps=10".
ARGS ?=

BIN := $(VENV)/bin
# Tests in one file share their fixtures, so each worker takes whole files.
# Three keep two cores busy, as tests also wait for timeouts and for other ranks.
WORKERS ?= 3
PYTEST = -m pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder
STACK := requirements/python$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])').txt
INSTALLED := $(VENV)/.installed
SGLANG := .venv-sglang/.installed
CURRENT := .venv-3.12

SGLANG_DEVICE ?= auto
# PyPI's torch is not the CUDA build that SGLang is tested with. Empty leaves it to pip's configuration.
SGLANG_TORCH_INDEX ?= https://download.pytorch.org/whl/cu134
SGLANG_BUILT := $(if $(wildcard .venv-sglang/lib/*/site-packages/sglang_kernel-*),cuda,cpu)
# A login node has no GPU, but Slurm knows of the cluster's.
HAS_GPUS = nvidia-smi -L >/dev/null 2>&1 || timeout 20 sinfo --noheader --format=%G 2>/dev/null | grep -q gpu
SGLANG_GUESS = $(shell if test $(SGLANG_BUILT) = cuda || $(HAS_GPUS); then echo cuda; else echo cpu; fi)
# Worked out once, and only if something is installed.
SGLANG_TARGET = $(eval SGLANG_TARGET := $(or $(filter-out auto,$(SGLANG_DEVICE)),$(SGLANG_GUESS)))$(SGLANG_TARGET)
SGLANG_PACKAGES_cpu = --no-deps --requirement $<
SGLANG_PACKAGES_cuda = $(addprefix --extra-index-url=,$(SGLANG_TORCH_INDEX)) $(shell grep '^sglang==' $<)

.PHONY: install install-sglang demo demo-agent demo-distill demo-dpo demo-grpo demo-ppo demo-rlhf demo-sft demo-stepwise demo-vision compare-verl benchmark gpu-wheels gpu-check lint format test test-all

install: $(INSTALLED)

$(INSTALLED): setup.py $(wildcard $(STACK))
	@test -f $(STACK) || { echo "megarl needs Python 3.11 or 3.12: make PYTHON=python3.12 ..."; exit 2; }
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(STACK) --editable '.[dev]'
	touch $@

install-sglang: $(SGLANG)

# SGLANG_DEVICE=cuda or cpu replaces an environment that was built for the other.
$(SGLANG): requirements/sglang-cpu.txt $(if $(filter-out auto $(SGLANG_BUILT),$(SGLANG_DEVICE)),FORCE)
	@case "$(SGLANG_DEVICE)" in auto|cuda|cpu) ;; *) echo "SGLANG_DEVICE must be auto, cuda or cpu"; exit 2;; esac
	@getconf GNU_LIBC_VERSION | { echo "glibc 2.34"; cat; } | sort -VC \
		|| { echo "SGLang needs glibc 2.34 or later; use the image (docs/image.md)"; exit 2; }
	@echo "Installing SGLang for $(SGLANG_TARGET). SGLANG_DEVICE=cuda or cpu chooses."
	$(PYTHON) -m venv $(if $(filter-out $(SGLANG_BUILT),$(SGLANG_TARGET)),--clear) .venv-sglang
	.venv-sglang/bin/python -m pip install --quiet $(SGLANG_PACKAGES_$(SGLANG_TARGET))
	touch $@

FORCE:

demo: demo-grpo

demo-agent demo-distill demo-dpo demo-grpo demo-ppo demo-rlhf demo-sft demo-stepwise demo-vision: demo-%: $(INSTALLED) $(if $(filter sglang,$(ENGINE)),$(SGLANG))
	$(BIN)/python tools/demo.py $* rollout.engine=$(ENGINE) $(ARGS)

compare-verl: .venv-verl/.installed
	PYTHONPATH=. .venv-verl/bin/python tools/compare_verl.py

.venv-verl/.installed: requirements/verl.txt
	$(PYTHON) -m venv .venv-verl
	.venv-verl/bin/python -m pip install --quiet --requirement $<
	.venv-verl/bin/python -m pip install --quiet --no-deps verl==0.9.1
	touch $@

benchmark: $(INSTALLED) $(if $(filter sglang,$(ARGS)),$(SGLANG)) .venv-trl/.installed
	$(BIN)/python -m tools.benchmarks.step $(or $(ARGS),short)

.venv-trl/.installed: requirements/trl.txt
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python -m pip install --quiet --requirement $<
	touch $@

# For a GPU machine with no network: run this elsewhere, and take .wheels along.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --dest .wheels \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --requirement requirements/gpu-check.txt

# The wheels are unpacked outside .wheels, so that it stays small enough to carry.
ifneq ($(wildcard .wheels/*.whl),)
gpu-check: build/gpu-check/.installed
	PYTHONPATH=$(CURDIR)/build/gpu-check $(PYTHON) -m tools.gpu_check $(ARGS)
else
gpu-check: $(INSTALLED)
	$(BIN)/python -m tools.gpu_check $(ARGS)
endif

build/gpu-check/.installed: $(wildcard .wheels/*.whl)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $(@D) $^
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	$(BIN)/python tools/config_reference.py > docs/configuration.md
	$(BIN)/python tools/api_reference.py > docs/api.md

test: $(INSTALLED) $(SGLANG)
	$(BIN)/python $(PYTEST) -m "not slow"

# Other people's agents, whose dependencies conflict with one another's. Harbor needs Python 3.12.
.venv-agents/.installed .venv-verifiers/.installed: .venv-%/.installed: requirements/%.txt | $(CURRENT)/.installed
	$(BIN)/uv venv --quiet --clear --python $(if $(filter verifiers,$*),$(CURRENT)/bin,$(BIN))/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --requirement $<
	touch $@

# Claude Code and Codex CLI, from npm. No install script runs, so the tests call Claude Code's binary itself.
.venv-npm/.installed: requirements/coding-agents.txt
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix $(@D) $$(cat $<)
	touch $@

test-all: $(INSTALLED) $(SGLANG) $(CURRENT)/.installed .venv-agents/.installed .venv-verifiers/.installed .venv-npm/.installed
	$(BIN)/python $(PYTEST)
	$(CURRENT)/bin/python $(PYTEST) -m "not slow or layout"

# uv finds a Python 3.12, also under pyenv, and installs this large stack several times faster than pip.
$(CURRENT)/.installed: setup.py requirements/python3.12.txt | $(INSTALLED)
	PYENV_VERSION=3.12 $(BIN)/uv venv --quiet --allow-existing --seed --python 3.12 $(CURRENT)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(CURRENT) \
		--constraint requirements/python3.12.txt --editable '.[dev]'
	touch $@
