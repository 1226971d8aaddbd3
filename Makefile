# Each target makes its own virtual environment on first use.
PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test test-core test-django test-lowest lint bench bench-features venv

demo: $(VENV)/.base
	$(VENV)/bin/glasspool demo $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest $(ARGS)

# The engine alone, which needs nothing compiled: for trying another interpreter.
test-core: $(VENV)/.base
	$(VENV)/bin/python -m pip install --quiet hypothesis pytest pytest-timeout
	$(VENV)/bin/python -m pytest tests/engine tests/dropin tests/stress $(ARGS)

# Django 6 needs Python 3.12 or later, and on those `make test` includes this.
DJANGO ?= django>=6.0
test-django: $(VENV)/.base
	$(VENV)/bin/python -m pip install --quiet '$(DJANGO)' gunicorn 'psycopg[binary]' redis pytest pytest-timeout
	$(VENV)/bin/python -m pytest tests/django $(ARGS)

# Every dependency at the floor that pyproject.toml gives it, and the tests that reach them.
FLOORS = import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	x = p["optional-dependencies"]; \
	print(*(d.replace(">=", "==") for d in p["dependencies"] + x["redis"] + x["postgres"]))
test-lowest: | venv
	$(VENV)/bin/python -m venv $(VENV)-lowest
	$(VENV)-lowest/bin/python -m pip install --quiet --editable . \
		$$($(VENV)/bin/python -c '$(FLOORS)') anthropic boto3 hypothesis numpy openai pandas \
		pydantic pytest pytest-timeout sentry-sdk
	$(VENV)-lowest/bin/python -m pytest tests/cli tests/codec tests/dashboard tests/streams \
		tests/metrics/test_collector.py tests/metrics/test_logs.py tests/metrics/test_serve.py \
		tests/metrics/test_console.py tests/backends/test_contract.py $(ARGS)

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# fastthreadpool needs a C compiler. Without it, its rows are left out.
bench: $(VENV)/.bench
	-$(VENV)/bin/python -m pip install --quiet --no-build-isolation fastthreadpool
	$(VENV)/bin/python -m benchmarks.verbs $(ARGS)
	$(VENV)/bin/python -m benchmarks.latency $(ARGS)
	$(VENV)/bin/python -m benchmarks.footprint $(ARGS)

# The last three of these need redis-server, and two of those PostgreSQL as well.
bench-features: $(VENV)/.bench
	$(VENV)/bin/python -m benchmarks.adaptive
	$(VENV)/bin/python -m benchmarks.batch
	$(VENV)/bin/python -m benchmarks.llm_batch
	$(VENV)/bin/python -m benchmarks.embeddings
	$(VENV)/bin/python -m benchmarks.coroutines
	$(VENV)/bin/python -m benchmarks.scrape
	$(VENV)/bin/python -m benchmarks.console
	$(VENV)/bin/python -m benchmarks.commands
	$(VENV)/bin/python -m benchmarks.backlog
	$(VENV)/bin/python -m benchmarks.store
	$(VENV)/bin/python -m benchmarks.fleet use
	$(VENV)/bin/python -m benchmarks.streams

# An environment that an old Python made, or that was left without pip, is set up again.
IS_RECENT = import sys; sys.exit(sys.version_info < (3, 11))
venv:
	@$(VENV)/bin/python -c 'import pip; $(IS_RECENT)' 2>/dev/null && exit; \
	$(PYTHON) -c '$(IS_RECENT)' || { \
		echo "glasspool needs Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.13" >&2; \
		exit 1; }; \
	rm -f $(VENV)/bin/python* $(VENV)/.base $(VENV)/.test $(VENV)/.lint $(VENV)/.bench; \
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | venv
	$(VENV)/bin/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: pyproject.toml | venv
	$(VENV)/bin/python -m pip install --quiet --editable '.[$*]'
	touch $@
