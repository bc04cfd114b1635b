PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers
INT8_PEERS := .venv-int8-peers
FRAMEWORKS := .venv-frameworks
LLAMA := .venv-llama
LLAMA_BUILD := 9222
DEMO_MODEL := distilbert/distilbert-base-uncased-finetuned-sst-2-english

# The folder of sst2-dev.tsv, sst2-calib.tsv and wikitext2-test-raw.txt.
TEXT ?= ../shared/data/text

.PHONY: chromium llama setup demo test lint dist conformance frameworks
.PHONY: bench bench-report bench-rules bench-int8 bench-comm

setup: .venv/built

# torch goes first and alone, so that no other package's choice of it is ever downloaded.
.venv/installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements-dev.txt)"
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

.venv/built: .venv/installed pyproject.toml $(wildcard native/* native/*/*)
	$(BIN)/pip install --quiet --no-deps --editable .
	$(BIN)/python -m compileall -q src
	touch $@

demo: setup
	$(BIN)/opscope inspect $(DEMO_MODEL)

test: setup
	$(BIN)/pytest --numprocesses=2 --dist=worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The wheel is built from the sdist, with warnings as errors.
dist: setup
	rm -rf build/dist
	$(BIN)/python -m build --outdir build/dist --config-setting=cmake.define.OPSCOPE_WERROR=ON
	OPSCOPE_DIST=build/dist $(BIN)/pytest tests/installed

# The peers patch torch and pin their own dependencies, so they live apart.
.venv-%/installed: benchmarks/requirements-%.txt requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "$$(grep '^torch==' requirements-dev.txt)"
	DS_ACCELERATOR=cpu $(@D)/bin/pip install --quiet --requirement $< \
		"$$(grep '^transformers==' requirements-dev.txt)"
	touch $@

# Apart too, since transformers imports it wherever it finds it.
$(PEERS)/torchao: $(PEERS)/installed
	$(PEERS)/bin/pip install --quiet --no-deps --upgrade --target $@ torchao==0.18.0
	touch $@

conformance: setup $(PEERS)/installed $(PEERS)/torchao
	PYTHONPATH=$(PEERS)/torchao $(BIN)/pytest tests/precision -k torchao
	OPSCOPE_MSPROBE=$(CURDIR)/$(PEERS)/bin/msprobe $(BIN)/pytest tests/formats -k msprobe

frameworks: $(FRAMEWORKS)/installed
	$(FRAMEWORKS)/bin/pip install --quiet .
	$(FRAMEWORKS)/bin/python benchmarks/conformance/check.py
	$(FRAMEWORKS)/bin/pytest tests/precision/test_megatron.py

# Where there is no llama.cpp to be had, its tests skip.
llama:
	@if [ -x $(LLAMA)/bin/llama-completion ]; then :; \
	elif ! command -v micromamba >/dev/null; then \
		echo "micromamba is not installed, so the tests of llama.cpp will skip"; \
	else \
		create() { micromamba create --quiet --yes --prefix "$(CURDIR)/$(LLAMA)" \
			--override-channels --channel conda-forge "$$1"; }; \
		create 'llama.cpp=$(LLAMA_BUILD)=cpu*' || create 'llama.cpp >=$(LLAMA_BUILD) cpu*' || \
		echo "conda-forge gave no llama.cpp for this machine, so its tests will skip"; \
	fi

# Without Chromium, the tests of the HTML report skip.
chromium:
	@if command -v chromium >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes \
			--no-install-recommends chromium fonts-dejavu-core >/dev/null; \
	else \
		echo "Chromium is not installed, so the tests of the HTML report will skip"; \
	fi

bench-rules: setup
	$(BIN)/python benchmarks/fp8_round_trip.py
	$(BIN)/python benchmarks/rules_overhead.py

bench-int8: setup llama $(INT8_PEERS)/installed
	$(BIN)/python benchmarks/int8_gemm.py
	$(BIN)/python benchmarks/int8_resnet.py
	$(BIN)/python benchmarks/int8_tune.py $(TEXT)
	$(BIN)/python benchmarks/int8_peers.py build/int8 --data $(TEXT) --peers $(INT8_PEERS)/bin/python

bench-comm: setup
	$(BIN)/python benchmarks/comm_generate.py
	$(BIN)/python benchmarks/comm_predict.py
	$(BIN)/python benchmarks/comm_predict_real.py
	$(BIN)/python benchmarks/comm_replay.py

bench-report: setup chromium
	$(BIN)/python benchmarks/inspect_time.py
	$(BIN)/python benchmarks/report_scale.py

bench: setup llama $(PEERS)/installed bench-report bench-rules bench-int8 bench-comm
	$(BIN)/python benchmarks/statistics_kernel.py
	$(BIN)/python benchmarks/dump_overhead.py --peers $(PEERS)/bin/python
	$(BIN)/python benchmarks/dump_memory.py
	$(BIN)/python benchmarks/diff_faults.py --peers $(PEERS)/bin/python
	$(BIN)/python benchmarks/diff_scale.py --peers $(PEERS)/bin/python
	$(BIN)/python benchmarks/until_nan.py --peers $(PEERS)/bin/python
	$(BIN)/python benchmarks/profile_torch.py
	$(BIN)/python benchmarks/profile_torch_table.py
	$(BIN)/python benchmarks/profile_torch_memory.py
	$(BIN)/python benchmarks/profile_llama.py
	$(BIN)/python benchmarks/read_profile.py
