# Each target sets up its own virtual environment under .venv/, the first time that it runs.

PYTHON ?= python3
DEMO := .venv/demo/bin
DEV := .venv/dev/bin
BENCH := .venv/bench/bin
CUDA := .venv/cuda/bin
SPARK := .venv/spark/bin
UV := .venv/uv/bin

# A module's tests stay together, since they share fixtures. Idle BLAS threads must not spin on the
# other workers' cores.
IN_PARALLEL := --numprocesses auto --maxprocesses 8 --dist loadfile
test test-slow test-models test-toolchains test-cuda test-opencl: export OPENBLAS_THREAD_TIMEOUT := 4

# The tests' kernels are kept between runs.
export PYCASP_TEST_CACHE ?= $(CURDIR)/.venv/kernels

# Through the environment, so that neither make nor the shell reads anything into a file's name.
export RECORDING := $(or $(value FILE),demo/conversation.opus)
unexport FILE

data_or_demo = $(if $(PYCASP_TEST_DATA),"$$PYCASP_TEST_DATA"/$(1)/*/*.opus,demo/conversation.opus)

.PHONY: demo test test-slow test-models test-toolchains test-cuda test-opencl test-cluster test-browser test-installs gpu gpu-opencl gpu-kit lint docs bench clean

# Standard output holds only the RTTM.
demo: .venv/demo/ready
	@$(DEMO)/pycasp diarize -- "$$RECORDING"

test: .venv/dev/ready
	$(DEV)/pytest $(IN_PARALLEL)

test-slow: .venv/dev/ready
	$(DEV)/pytest $(IN_PARALLEL) -m "slow and not (models or simulated or opencl or gpu or toolchains or cluster or browser)"

# Downloads the two pretrained networks, unless the configuration names files for them, and the
# smallest Whisper.
test-models: .venv/dev/ready
	$(DEV)/pytest $(IN_PARALLEL) -m "models and not (simulated or opencl or gpu)"

# Needs gcc with its sanitizers, clang with its OpenMP, LIBSVM's svm-predict, and for Arm
# aarch64-linux-gnu-gcc and qemu-aarch64.
test-toolchains: .venv/dev/ready
	$(DEV)/pytest -m "toolchains or widths"

# Needs g++, and no card.
test-cuda: .venv/cuda/ready
	$(CUDA)/python -m pytest $(IN_PARALLEL) -m "(simulated or nvcc) and not models"

# Needs an OpenCL driver, such as PoCL, and Oclgrind, and downloads the two pretrained networks.
test-opencl: .venv/dev/ready
	$(DEV)/pytest $(IN_PARALLEL) -m opencl

# Needs Java 17, Maven, and Linux with user namespaces. The cluster cannot reach the hub.
test-cluster: .venv/spark/ready
	$(SPARK)/python tests/fetch_models.py
	$(SPARK)/python hadoop/cluster.py -- $(SPARK)/python -m pytest -m cluster

# Needs chromium and chromedriver.
test-browser: .venv/dev/ready
	$(DEV)/pytest -m browser

# Needs python3.10, python3.12 and python3.13.
test-installs: .venv/dev/ready
	$(DEV)/pytest -m installs

# Needs a card and its driver.
gpu: .venv/cuda/ready
	$(CUDA)/pycasp info --backend cuda
	$(CUDA)/python -m pytest $(IN_PARALLEL) -m "gpu and not models"
	$(CUDA)/python benchmarks/gpu_diarization.py "$$RECORDING"
	$(CUDA)/python benchmarks/gpu.py
	$(CUDA)/python benchmarks/composition.py cuda

# The same for the first OpenCL device.
gpu-opencl: .venv/dev/ready
	$(DEV)/pycasp info --backend opencl
	$(DEV)/pytest $(IN_PARALLEL) -m "opencl and not models" -k "not oclgrind"
	$(DEV)/python benchmarks/gpu_diarization.py "$$RECORDING" --backend opencl
	$(DEV)/python benchmarks/gpu.py opencl
	$(DEV)/python benchmarks/composition.py opencl

# A folder that does as `make gpu` does on a machine with no package index. With FILE=, it also
# times diarization on that recording.
gpu-kit: .venv/dev/ready
	rm -rf build/gpu-kit
	$(DEV)/python gpu/make_kit.py build/gpu-kit $(if $(value FILE),--recording "$$RECORDING")

lint: .venv/dev/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

# The manual, as a site in build/site. A dead link fails.
docs: .venv/dev/ready
	rm -rf build/manual && mkdir -p build/manual
	tar -cf - *.md LICENSE docs training/README.md | tar -xf - -C build/manual
	$(DEV)/mkdocs build --strict

bench: .venv/bench/ready
	$(BENCH)/python benchmarks/em.py
	$(BENCH)/python benchmarks/kmeans.py
	$(BENCH)/python benchmarks/hmm.py
	$(BENCH)/python benchmarks/variants.py
	$(BENCH)/python benchmarks/scaling.py
	$(BENCH)/python benchmarks/diarization.py demo/conversation.opus
	$(BENCH)/python benchmarks/sherpa.py $(if $(PYCASP_TEST_DATA),"$$PYCASP_TEST_DATA"/speech/real/*.opus "$$PYCASP_TEST_DATA"/speech/diarization/ami*.opus,demo/conversation.opus)
	$(BENCH)/python benchmarks/networks.py demo/conversation.opus
	$(BENCH)/python benchmarks/hour.py demo/conversation.opus
	$(BENCH)/python benchmarks/features.py
	$(BENCH)/python benchmarks/composition.py
	$(BENCH)/python benchmarks/deferred.py $(call data_or_demo,music)
	$(BENCH)/python benchmarks/svm.py
	$(BENCH)/python benchmarks/svm_answers.py
	$(BENCH)/python benchmarks/grid_search.py
	$(BENCH)/python benchmarks/estimators.py
	$(BENCH)/python benchmarks/custom.py
	$(BENCH)/python benchmarks/denoise.py
	$(BENCH)/python benchmarks/events_speed.py $(call data_or_demo,events)
	$(BENCH)/python benchmarks/music.py $(call data_or_demo,music)
	$(BENCH)/python benchmarks/music_million.py
	$(BENCH)/python hadoop/cluster.py -- $(BENCH)/python benchmarks/runners.py demo/conversation.opus

clean:
	rm -rf .venv build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

.venv/dev/ready: EXTRAS := [dev]
.venv/bench/ready: EXTRAS := [dev,bench,spark]
.venv/cuda/ready: EXTRAS := [dev,cuda]
.venv/spark/ready: EXTRAS := [dev,spark]
# uv does not read pip's settings, so it is told of any mirror that they name.
.venv/%/ready: export UV_DEFAULT_INDEX ?= $(or $(PIP_INDEX_URL),$(shell $(UV)/pip config get global.index-url 2>/dev/null))
.venv/%/ready: setup.cfg pyproject.toml | $(UV)/uv
	@echo "Setting up $(@D) ..." >&2
	@$(UV)/uv venv --quiet --clear --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(@D) >&2
	@$(UV)/uv pip install --quiet --python $(@D) --editable ".$(EXTRAS)" >&2
	@touch $@

# uv installs the packages in seconds, where pip takes a minute or more.
$(UV)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("PyCASP needs Python 3.10 or later. Name one, as in: make PYTHON=python3.12")'
	@$(PYTHON) -m venv .venv/uv >&2
	@$(UV)/pip install --quiet "uv>=0.8" >&2
