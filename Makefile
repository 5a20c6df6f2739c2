# Every target builds .venv first, but gpu-check, which uses the Python at hand. PYTHON= names another for either.
BASE_PYTHON := $(or $(PYTHON),python$(shell cat .python-version))
PYTHON ?= python3
BIN := .venv/bin
# Human speech to score on: make quickstart DATA="a.jsonl b.jsonl". barista takes one; listener and an4 train on one.
DATA ?=
# Human speech that is no request, on which quickstart and barista count false calls
OTHER ?=
# Human speech for listener to score on
DEV ?=
# With FROM=listener, the barista starts from runs/listener/model.
FROM ?=

.PHONY: quickstart listener barista an4 ablation voila test lint gpu-check lock

quickstart: .venv/core
	$(BIN)/python -m examples.quickstart $(if $(DATA),--data $(DATA)) $(if $(OTHER),--other $(OTHER))

listener: .venv/synth
	$(BIN)/python -m examples.listener $(if $(DATA),--data $(DATA)) $(if $(DEV),--dev $(DEV))

ablation: .venv/core
	$(BIN)/python -m examples.ablation $(if $(DATA),--data $(DATA))

voila: .venv/synth
	$(BIN)/python -m examples.voila_quickstart $(if $(DATA),--data $(DATA))

# docs/your-agent.md explains each line.
barista: .venv/core
	$(if $(DATA),$(BIN)/python data.py $(DATA))
	$(BIN)/python examples/barista.py runs/barista
	$(BIN)/python -m examples.declines runs/barista/chats.jsonl runs/barista/declines.jsonl
	$(BIN)/python data.py runs/barista/chats.jsonl --show 1
	$(BIN)/python synth.py runs/barista/chats.jsonl runs/barista/speech --speed 0.9 1.6 --recogniser None
	$(BIN)/python synth.py runs/barista/declines.jsonl runs/barista/declines --speed 0.9 1.6 --recogniser None
	$(BIN)/python align.py recipes/barista$(FROM:%=-%)-0.toml --out runs/barista/aligned
	$(BIN)/python train.py recipes/barista-2.toml --out runs/barista
	$(BIN)/python synth.py runs/barista/labels.jsonl runs/barista/labels --voices piper:en_US-john-medium --recogniser None
	$(BIN)/python eval.py tools runs/barista/model runs/barista/labels --json runs/barista/labels.json
	$(if $(OTHER),$(BIN)/python -m examples.false_calls runs/barista/model $(OTHER) --json runs/barista/false-calls.json)
ifeq ($(DATA),)
	$(BIN)/python synth.py runs/barista/test.jsonl runs/barista/test --voices piper:en_GB-cori-high --recogniser None
	@echo "No DATA= was given, so this score is synthetic: sentences, schemas and a voice kept out of training."
endif
	$(BIN)/python eval.py tools runs/barista/model $(or $(DATA),runs/barista/test) --json runs/barista/report.json

ifeq ($(DATA),)
an4:
	@echo "Download and unpack https://dldata-public.s3.us-east-2.amazonaws.com/an4_sphere.tar.gz, and write its"
	@echo "manifest with NeMo's scripts/dataset_processing/process_an4_data.py. Then:"
	@echo "  make an4 DATA=an4/train_manifest.json"
	@exit 2
else
an4: .venv/core
	$(BIN)/python examples/an4.py $(DATA) runs/an4
	$(BIN)/python align.py recipes/an4-0.toml --out runs/an4/aligned
	$(BIN)/python train.py recipes/an4-2.toml --out runs/an4
	$(BIN)/python eval.py asr runs/an4/model runs/an4/test.jsonl --json runs/an4/report.json
endif

test: .venv/test
	$(BIN)/python -m pytest

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

# Only the files with GPU tests are collected, since the others import audio libraries that a GPU node may lack.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: this Python sees no GPU')"
	$(PYTHON) -m pytest -q -m gpu $$(grep -rlE --include='test_*.py' 'mark\.gpu|\bCUDA\b' tests)
	$(PYTHON) bench.py loss moe decode train --json runs/gpu-check.json

# The newest versions that pyproject.toml allows, for every system. torch's own CUDA libraries are left to torch.
lock:
	$(BASE_PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra test --universal --python-version $$(cat .python-version) \
		--no-annotate --no-header > .venv/resolved.txt
	(echo '# The tested versions. `make lock` writes this file.'; grep -vE '^(nvidia|cuda)-' .venv/resolved.txt) > constraints.txt

.venv/core: pyproject.toml constraints.txt
	$(BASE_PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

# An extra of pyproject.toml: .venv/test, .venv/synth, ...
.venv/%: .venv/core
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
