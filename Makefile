PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all test-lowest test-slurm gpu-check bench

demo: .venv/.installed
	$(BIN)/accelerate launch --quiet --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/deepsdf.py --spec demo

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-all: test
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow
	$(MAKE) test-lowest

test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tests/lowest.py > .venv-lowest/pins.txt
	.venv-lowest/bin/pip install --quiet -c .venv-lowest/pins.txt -e '.[test,colmap,draco,e57,ros]'
	.venv-lowest/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slurm: .venv/.installed
	$(BIN)/pytest -rs tests/slurm

gpu-check: .venv/.installed
	$(BIN)/python -m benchmarks.gpu_check $(CHECK)

bench: .venv/.installed
	$(BIN)/pip install --quiet --only-binary :all: pymeshlab==2025.7.post1 || echo "Going on without Poisson."
	$(BIN)/pip install --quiet --only-binary :all: kiss-icp==1.3.0 || echo "Going on without KISS-ICP."
	$(BIN)/python -m benchmarks $(BENCH)

.venv/.installed: requirements.txt requirements-optional.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	grep -v '^#' requirements-optional.txt | while read -r pin; do \
		$(BIN)/pip install --quiet --only-binary :all: "$$pin" || echo "Going on without $$pin: its tests are skipped."; done
	touch $@
