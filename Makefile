# Each target sets up what it needs, in .venv. Only Python 3.10+ and make must be there already.
PYTHON ?= python3
PORT ?= 8080
WORKERS ?= 4
TORCH ?= torch==2.13.0

BIN := $(CURDIR)/.venv/bin
# Where PYTHONDONTWRITEBYTECODE is set, as in many images, Airflow would otherwise start three times slower.
# Two distributions provide `torchx`. .venv has the release, and CI puts the nightly build in front of it.
INSTALL := "$(BIN)/uv" pip install --quiet --compile-bytecode --python "$(BIN)/python" --excludes .ci/excludes.txt torchx==0.7.0
TOOLS := $(CURDIR)/.tools
export PATH := $(BIN):$(TOOLS)/bin:$(PATH)
# Airflow's newest pre-release, with TorchX's nightly build.
NEXT_PYTEST := PATH="$(TOOLS)/next/bin:$(PATH)" PYTHONPATH="$(TOOLS)/nightly" .ci/pytest "$(TOOLS)/next/bin/python" -m pytest
WITHOUT_AIRFLOW := runtime task transport storage requirements backends/lsf labs
CLEARS_AND_RETRIES := compat or clear or state_is_deleted or scancel or (adopts and kill-slurm)
VERSION_SETS := test-next-airflow-services test-python-3.8 test-slurm-22.05 test-slurm-newest test-next-airflow
BESIDE_OTHERS = -n 2 -o cache_dir=.pytest_cache/$@

.PHONY: help demo ui quick test test-versions $(VERSION_SETS) lint bench labs clean

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/make \1	\2/p' Makefile | expand -t 20

demo: .venv/.package ## Run three jobs in a row through Airflow, on this machine
	@bash dags_examples/demo.sh .demo/cli

ui: .venv/.package ## Open the examples in Airflow on 127.0.0.1:8080, until Ctrl-C
	@trap 'tests/labs/airflow.sh down .demo/ui' EXIT; trap 'exit 0' INT TERM; \
	DAGS_DIR="$(CURDIR)/dags_examples" AIRFLOW__CORE__TEST_CONNECTION=Enabled tests/labs/airflow.sh up .demo/ui $(PORT) && \
	echo "Ctrl-C stops it." && while sleep 1; do :; done

quick: .venv/.test ## Run the tests that need no cluster and little time
	"$(BIN)/pytest" --leave-out-missing -n $(WORKERS) -m "not slow" $(ARGS)

test: .venv/.labs ## Run every test that this machine can host
	.ci/pytest "$(BIN)/pytest" --leave-out-missing -n $(WORKERS) $(ARGS)

# Each set spends much of its time waiting for a lab, so they run side by side.
test-versions: .venv/.labs ## Run short sets on other versions of Slurm, Python, TorchX and Airflow; needs `make labs`
	$(MAKE) --jobs=3 --keep-going --output-sync $(VERSION_SETS)

test-next-airflow-services:
	$(NEXT_PYTEST) $(BESIDE_OTHERS) tests/compat tests/lifecycle/test_tasks.py -m slow -k "$(CLEARS_AND_RETRIES)"

test-next-airflow:
	$(NEXT_PYTEST) $(BESIDE_OTHERS) -m "not slow" $(addprefix --ignore=tests/,$(WITHOUT_AIRFLOW))

test-slurm-22.05 test-slurm-newest: test-slurm-%:
	LAB_SLURM=$* .ci/pytest "$(BIN)/pytest" $(BESIDE_OTHERS) -m each_slurm

test-python-3.8:
	NODE_PYTHON="$(TOOLS)/bin/python3.8" PYTHONPATH="$(TOOLS)/nightly" .ci/pytest "$(BIN)/pytest" $(BESIDE_OTHERS) \
		tests/runtime tests/conformance -k "runtime or local" -m "not slurm and not lsf and not ray"

lint: .venv/.test ## Check style, types and import layers
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/lint-imports" --no-cache
	"$(BIN)/mypy"

bench: .venv/.labs ## Run the benchmarks and print their table; needs `make labs`
	"$(BIN)/python" -m benchmarks $(ARGS)

labs: .venv/.labs ## Install Slurm, PostgreSQL and the rest for the tests (Debian, as root)
	bash .ci/install-labs

clean: ## Remove all that the other targets made in this folder
	rm -rf .venv .tools .demo .*_cache

.venv/bin/uv:
	@echo "Setting up .venv"
	@$(PYTHON) -m venv .venv
	@"$(BIN)/python" -m pip install --quiet --disable-pip-version-check uv

.venv/.package: pyproject.toml | .venv/bin/uv
	@$(INSTALL) --editable .
	@touch $@

.venv/.test: .venv/.package
	@$(INSTALL) --editable ".[lint,test]"
	@touch $@

# torch goes through pip, which finds a CPU build if pip's configuration offers one.
.venv/.labs: .venv/.test
	"$(BIN)/python" -c "import torch" 2>/dev/null || "$(BIN)/python" -m pip install --quiet "$(TORCH)"
	@$(INSTALL) --editable ".[labs]"
	@touch $@
