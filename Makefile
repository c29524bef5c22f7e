# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-all quick lint docs bench bench-wide gpu gpu-wheels test-lowest test-xla test-slurm test-ray test-s3 test-libraries

demo: .venv/examples
	$(BIN)/shoal run -n 2 examples/digits.py

# The tests start hundreds of processes, which should not each compile the source.
test: lint docs
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -n 3 --dist worksteal -m "not extra"

test-all: test
	$(BIN)/pytest -n 3 --dist worksteal -m extra

quick: .venv/dev
	$(BIN)/python -m compileall -q src tests
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site goes to build/site. Any warning is an error.
docs: .venv/dev
	$(BIN)/mkdocs build

bench: .venv/dev
	$(BIN)/shoal bench --plot
	$(BIN)/shoal bench start
	$(BIN)/shoal bench epoch
	$(BIN)/shoal bench threads

# Many models, through each way to call Shoal. `python -m benchmarks --help` has the options.
bench-wide: .venv/dev
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.results

# This one uses PYTHON as it is, with its own torch, and needs no network. See CONTRIBUTING.md.
OUT ?= build/gpu
gpu:
	$(PYTHON) tools/gpu.py run "$(OUT)" $(if $(SHORT),--short)

GPU_PYTHON ?= 3.12
GPU_MACHINE ?= x86_64
gpu-wheels:
	$(PYTHON) tools/gpu.py wheels $(GPU_PYTHON) $(GPU_MACHINE)

# The quick tests, on the lowest version of each package that pyproject.toml allows: about 7 GB.
test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest -m "not slow"
	.venv-lowest/bin/pytest -m slow tests/contracts

# torch_xla is left to `test-xla`, since Transformers would take its device.
.venv-lowest/ready: pyproject.toml setup.py $(wildcard src/shoal/*/kernel/* src/shoal/*/*/kernel/*)
	$(PYTHON) -m venv $(@D)
	grep -oE '[a-z_-]+>=[0-9.]+' pyproject.toml | grep -v torch_xla | sed 's/>=/==/' > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --no-compile -r $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --no-compile --no-build-isolation -c $(@D)/floors.txt --editable ".[dev]"
	touch $@

# torch_xla needs an older torch, several gigabytes of it, so this stays out of `make test`.
test-xla: .venv-xla/ready
	PJRT_DEVICE=CPU .venv-xla/bin/pytest tests/strategies/test_xla.py

.venv-xla/ready: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 hypothesis pytest pytest-timeout --editable ".[xla]"
	touch $@

# These need root. Each unpacks its scheduler under build/, and runs it with only loopback.
test-slurm test-ray: test-%: .venv/dev
	$(BIN)/python tools/schedulers.py $*

# Likewise for an S3 server. This also needs micromamba.
test-s3: .venv/dev
	$(BIN)/python tools/s3.py

# fastai, Ignite, skorch and Stable-Baselines3, each with the one line and without it.
test-libraries: .venv-libraries/ready
	.venv-libraries/bin/python -m pytest tests/third_party/one_line.py

# This environment also sees what is in .venv, so it needs no torch of its own. fastai would
# bring torchvision, and so another torch, which only `fastai.vision` needs.
PACKAGES := import sysconfig; print(sysconfig.get_path('purelib'))
.venv-libraries/ready: tests/third_party/requirements.txt .venv/dev
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python -c "$(PACKAGES)")')" > "$$($(@D)/bin/python -c "$(PACKAGES)")/dev.pth"
	$(@D)/bin/pip install --quiet -r $<
	$(@D)/bin/pip install --quiet --no-deps fastai==2.8.12
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# pip would compile on one core. Some packages ship files that are for another Python.
.venv/examples .venv/dev: pyproject.toml setup.py $(wildcard src/shoal/*/kernel/* src/shoal/*/*/kernel/*) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable ".[$(@F)]"
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@
