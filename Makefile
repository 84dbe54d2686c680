PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
COLAB_PYTHON ?= python3.13
NEWER_PYTHONS ?= python3.13 python3.14
VENV ?= .venv
RUN = PATH="$(abspath $(VENV))/bin:$$PATH"
PYTEST = $(RUN) pytest -n 2
SIDEBAR = $(shell find labextension/src labextension/style labextension/schema -type f) \
          labextension/package-lock.json

.PHONY: demo test lint test-long test-slow test-newer test-gpu test-gpu-long test-colab test-oldest test-cpu bench

demo: $(VENV)/.demo $(VENV)/.package
	@$(RUN) python scripts/demo.py $(if $(HEADLESS),--headless)

test: lint
	@scripts/needs cc
	$(PYTEST) -m "not slow and not long"

lint: $(VENV)/.dev $(VENV)/.package
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache
	cd labextension && $(RUN) npm run --silent lint

# Real libraries, the server, the browser, and tests that start many kernels or search whole heaps.
test-long: $(VENV)/.dev $(VENV)/.package
	@scripts/needs cc chromium
	$(PYTEST) -m "long and not slow"

# All that `test` leaves out to stay short.
test-slow: test-long test-newer $(VENV)/.tutorials
	$(RUN) mypy --platform win32 --cache-dir .mypy_cache/win32
	$(PYTEST) -m slow

# The heap's tests depend on the interpreter's insides.
test-newer:
	@scripts/needs cc $(NEWER_PYTHONS)
	set -e; for python in $(NEWER_PYTHONS); do \
	  venv=.venv-$$(basename $$python); \
	  $(MAKE) VENV=$$venv PYTHON=$$python $$venv/.demo $$venv/.test $$venv/.package; \
	  $(MAKE) VENV=$$venv run-suite ONLY=heap; \
	done

# One test at a time, since they share the real card. The first half starts with tests/card.
test-gpu: test-gpu-1 test-gpu-2
test-gpu-%: $(VENV)/.dev $(VENV)/.package
	GPUMEM_REAL_GPU=1 $(RUN) pytest tests/card tests/kernel --half $* -m "not slow and not simulated and not long"

test-gpu-long: $(VENV)/.dev $(VENV)/.package
	@scripts/needs chromium
	GPUMEM_REAL_GPU=1 $(RUN) pytest -m "long and not slow and not simulated"

test-colab:
	@scripts/needs cc $(COLAB_PYTHON)
	$(MAKE) VENV=.venv-colab PYTHON=$(COLAB_PYTHON) .venv-colab/.colab .venv-colab/.package
	$(MAKE) VENV=.venv-colab run-suite ONLY="not slow and not long"

test-oldest:
	@scripts/needs cc chromium $(OLDEST_PYTHON)
	$(MAKE) VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) .venv-oldest/.oldest .venv-oldest/.package
	$(MAKE) VENV=.venv-oldest PYTHON=$(OLDEST_PYTHON) run-suite
	$(MAKE) test-cpu

# CPU_TORCH is how pip finds a CPU build on this machine.
CPU_TORCH ?= torch --index-url https://download.pytorch.org/whl/cpu
test-cpu:
	$(MAKE) VENV=.venv-cpu .venv-cpu/.test .venv-cpu/.package
	.venv-cpu/bin/pip install -q jupyterlab
	.venv-cpu/bin/pip install -q $(CPU_TORCH)
	$(MAKE) VENV=.venv-cpu run-suite

.PHONY: run-suite
run-suite:
	$(PYTEST) -m "$(or $(ONLY),not slow and not libraries)"

# A peer brings in the deprecated stand-in for nvidia-ml-py, which warns at every import of torch.
bench: $(VENV)/.dev $(VENV)/.peers $(VENV)/.package
	@$(VENV)/bin/pip uninstall -qy pynvml 2>/dev/null
	$(RUN) python -m benchmarks $(ONLY)

$(VENV)/.pip:
	@scripts/needs $(PYTHON)
	$(PYTHON) -m venv $(VENV) || { echo "Install Python's venv module (Debian: python3-venv)."; exit 1; }
	$(VENV)/bin/pip install -q "pip>=25.1"
	@touch $@

# One stamp for each dependency group in pyproject.toml.
$(addprefix $(VENV)/.,demo dev test colab oldest tutorials peers): $(VENV)/.%: pyproject.toml $(VENV)/.pip
	$(VENV)/bin/pip install -q --group $*
	@touch $@

# This builds the sidebar too.
$(VENV)/.package: pyproject.toml $(SIDEBAR) $(VENV)/.pip
	$(VENV)/bin/pip install -q -e .
	@touch $@
