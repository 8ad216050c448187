# Every target sets itself up: Python 3.11 or later and make are all that it needs.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-quick test-real system lint format lock clean

demo: $(READY)
	$(BIN)/tms-wheelkit build csrc --arch aarch64 --cuda 13.0 --output-dir wheelhouse

test: lint system
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: $(READY)
	$(BIN)/pytest -m "quick and not real" -n 2 --dist loadfile

test-real: system
	$(BIN)/pytest -m real -n 2 --dist loadfile --durations=10

# If this fails, only the tests that need git or podman do.
system: $(READY)
	-$(BIN)/python -m tests.support.system

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/python -m scripts.write_reference

lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --group dev --universal --python-version 3.11 \
		--generate-hashes --no-header --quiet --output-file requirements-dev.txt

clean:
	rm -rf .venv wheelhouse dist

$(READY): requirements-dev.txt pyproject.toml
	@$(PYTHON) scripts/make_venv.py .venv
	@touch $@
