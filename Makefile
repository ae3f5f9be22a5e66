# The Python of .python-version where there is one; a Jetson has only its own.
PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet

# Test modules that name a system peer or import a helper that starts one.
PEER_PATTERN := require_(program|library)|drivers\.peers|\b(aravis|gst|ffmpeg|ffprobe|mediamtx|srt|chromium|xvfb)
PEER_TESTS = $(shell grep -rliE --include='test_*.py' '$(PEER_PATTERN)' tests | sort)

.PHONY: demo test test-without-peers test-slow lint

demo: .venv/base.stamp
	$(BIN)/rtfuse demo $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Each of these tests must pass, or skip with its reason, on a machine without the peers.
test-without-peers: .venv/dev.stamp
	.ci/without-peers $(BIN)/pytest $(PEER_TESTS) $(ARGS)

test-slow: .venv/dev.stamp
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base.stamp: pyproject.toml | $(BIN)/python
	$(PIP) --editable .
	touch $@

# polanalyser, a peer in the tests, asks for the desktop build of OpenCV, which would replace the headless one.
.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[train,window,dev]'
	$(PIP) --no-deps polanalyser==3.0.0
	touch $@ .venv/base.stamp
