# `make run` and `make test` work on a machine with only Python and make: they set up .venv first.
PYTHON ?= python3
VENV ?= .venv
RANKS ?= 8
ARGS ?=

# The machine's own MPI if it has one, else the mpich wheel; and CuPy with NCCL if it has a GPU.
CUDA_MAJOR := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
CUDA_EXTRA := $(if $(CUDA_MAJOR),$(if $(filter 12,$(CUDA_MAJOR)),cuda12,cuda13))
comma := ,
EXTRAS := hub$(if $(shell command -v mpirun),,$(comma)mpich)$(if $(CUDA_EXTRA),$(comma)$(CUDA_EXTRA))

BIN := $(abspath $(VENV))/bin
RUN := PATH="$(BIN):$$PATH"

# Open MPI must be told that it may run more ranks than cores, or as root. MPICH ignores these.
export OMPI_MCA_rmaps_base_oversubscribe := 1
export PRTE_MCA_rmaps_default_mapping_policy := :oversubscribe
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1

.PHONY: run test lint bench kernels gpu-check clean

run: $(VENV)/.run
	$(RUN) mpirun -n $(RANKS) "$(BIN)/python" -m mpar.train $(ARGS)

# Two files at a time. One BLAS thread each, as idle ones spin.
test: $(VENV)/.dev
	$(RUN) OMP_NUM_THREADS=1 python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: $(VENV)/.dev
	$(RUN) python tools/bench.py $(ARGS)

gpu-check: $(VENV)/.dev
	$(RUN) python tools/gpu_check.py

# The real CuPy and NVRTC need no GPU for this. They get a venv of their own, so as not to meet the test doubles.
kernels: $(VENV)/.kernels
	PYTHONPATH=. "$(VENV)/kernels/bin/python" tools/check_kernels.py

clean:
	rm -rf "$(VENV)" build *.egg-info

$(VENV)/.run: setup.cfg
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet -e ".[$(EXTRAS)]"
	touch "$@"

$(VENV)/.dev: $(VENV)/.run
	"$(BIN)/python" -m pip install --quiet -e ".[dev]"
	touch "$@"

$(VENV)/.kernels: Makefile
	$(PYTHON) -m venv "$(VENV)/kernels"
	"$(VENV)/kernels/bin/python" -m pip install --quiet ml_dtypes xxhash cupy-cuda13x==14.2.0 \
		nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96
	touch "$@"
