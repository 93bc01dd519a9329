# PYTHON makes .venv, and its PyTorch is reused if it has one.
PYTHON ?= python3
IN_VENV := PATH="$(CURDIR)/.venv/bin:$$PATH"
# Keeps the precompiled headers from one run to the next. The odd name is a test too.
KETTLE_TEST_CACHE_DIR ?= .venv/test cache é
PYTEST := $(IN_VENV) KETTLE_TEST_CACHE_DIR="$(KETTLE_TEST_CACHE_DIR)" pytest --ignore tests/trainers

.PHONY: demo test test-slow gpu-check docs

demo: .venv/.ready-demo
	$(IN_VENV) kettle run collectives/logsumexp collectives/masked_sum --model shipped

test: .venv/.ready-test
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) lint-imports
	$(IN_VENV) mypy & $(PYTEST) -m "not (gpu or idle_cores or slow)" \
		--numprocesses 3 --dist loadfile --no-loadscope-reorder && wait $$!
	$(PYTEST) -m "gpu or idle_cores" --quiet

test-slow: .venv/.ready-test
	$(PYTEST) -m slow --numprocesses 2

gpu-check: .venv/.ready-test
	$(PYTEST) --gpu-check -m "not idle_cores" --numprocesses 8 --dist worksteal --quiet
	$(PYTEST) --gpu-check -m idle_cores --quiet

docs: .venv/.ready-test
	$(IN_VENV) python scripts/command_reference.py

.venv/.ready-test: EXTRAS := dev all
.venv/.ready-demo .venv/.ready-test: pyproject.toml scripts/make_venv.py
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "kettle needs Python 3.11 or later, and $(PYTHON) is older or missing." \
			"Name another: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	@"$(PYTHON)" scripts/make_venv.py $(EXTRAS)
	@touch .venv/.ready-demo $@
