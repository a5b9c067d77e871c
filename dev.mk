# The goals that use a private server. docs/development.md describes them and their variables.

PG_VERSION ?= 18
JOBS ?= $(shell nproc)
# Other versions lay out and judge the same code differently.
LLVM_VERSION = 22
# Options for the program behind the goal.
ARGS ?=

ifeq ($(PG_CONFIG),)
ifeq ($(filter 16 17 18,$(PG_VERSION)),)
$(error PG_VERSION must be 16, 17 or 18)
endif
ENV_DIR = $(CURDIR)/build/env$(PG_VERSION)
SERVER_CONFIG = $(ENV_DIR)/bin/pg_config
PYTHON = $(ENV_DIR)/bin/python
TOOLS = $(ENV_DIR)/.complete
OBJ_DIR ?= build/dev$(PG_VERSION)
else
SERVER_CONFIG := $(abspath $(shell command -v '$(PG_CONFIG)'))
ifeq ($(SERVER_CONFIG),)
$(error PG_CONFIG names $(PG_CONFIG), which is not a program)
endif
has_modules = $(shell $(1) -c 'import h5py, matplotlib, numpy, psycopg, xdist' 2>/dev/null && echo $(1))
ifeq ($(PYTHON),)
PYTHON := $(or $(call has_modules,$(dir $(SERVER_CONFIG))python3),$(call has_modules,python3))
endif
ifeq ($(PYTHON),)
PYTHON = $(CURDIR)/build/venv/bin/python
TOOLS = build/venv/.complete
endif
# Two installations of one version must not share objects.
OBJ_DIR ?= build/dev-$(firstword $(shell echo '$(SERVER_CONFIG)' | cksum))
endif

pg_config = $(shell $(SERVER_CONFIG) --$(1))
BUILD = $(MAKE) --no-print-directory -s -j$(JOBS) PG_CONFIG=$(SERVER_CONFIG) OBJ_DIR=$(OBJ_DIR)
RUN = ANN_PG_CONFIG=$(SERVER_CONFIG) ANN_BUILD_DIR=$(abspath $(OBJ_DIR)) \
	PYTHONPATH=$(CURDIR)/test $(or $(PYTHON_FOR_RUN),$(PYTHON)) -u -m
CLIENTS_PYTHON = $(CURDIR)/build/clients/bin/python
BENCH_CLIENT = $(OBJ_DIR)/bench-client

demo: extension
	@$(RUN) harness.demo $(ARGS)

test: unit-programs $(BENCH_CLIENT) $(if $(UPGRADE_FROM),old-extension)
	@ANN_OLD_PG_CONFIG=$(abspath $(UPGRADE_FROM)) ANN_OLD_BUILD_DIR=$(abspath $(OLD_OBJ_DIR)) \
		$(RUN) harness.suite $(ARGS)

# For the test of pg_upgrade.
OLD_OBJ_DIR = $(OBJ_DIR)-from-$(firstword $(shell echo '$(UPGRADE_FROM)' | cksum))
old-extension: unit-programs
	@+$(MAKE) --no-print-directory -f dev.mk extension PG_CONFIG=$(UPGRADE_FROM) PYTHON=$(PYTHON) \
		OBJ_DIR=$(OLD_OBJ_DIR)

ADDRESS_CHECKS = -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

test-sanitized:
	@+ASAN_OPTIONS=allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
		$(MAKE) --no-print-directory test NVCC= OBJ_DIR=$(OBJ_DIR)-asan SANITIZE='$(ADDRESS_CHECKS)'

test-threads: $(TOOLS)
	@+$(BUILD) OBJ_DIR=$(OBJ_DIR)-tsan SANITIZE=-fsanitize=thread $(OBJ_DIR)-tsan/unit/slots
	$(OBJ_DIR)-tsan/unit/slots

# libFuzzer needs clang. Each target keeps its corpus, and any input that fails, in FUZZ_DIR.
FUZZ_DIR = build/fuzz
FUZZ_SECONDS ?= 60
FUZZ_CHECKS = $(ADDRESS_CHECKS) -fsanitize=fuzzer-no-link -Wno-pass-failed
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard test/fuzz/*.c)))

fuzz: $(TOOLS)
	@+$(BUILD) CC=clang-$(LLVM_VERSION) OBJ_DIR=$(FUZZ_DIR) SANITIZE='$(FUZZ_CHECKS)' \
		$(FUZZ_TARGETS:%=$(FUZZ_DIR)/fuzz-%)
	@cd $(FUZZ_DIR) && for target in $(FUZZ_TARGETS); do mkdir -p corpus-$$target && \
		ASAN_OPTIONS=allocator_may_return_null=1 OMP_NUM_THREADS=1 ./fuzz-$$target corpus-$$target \
		-max_total_time=$(FUZZ_SECONDS) -timeout=30 -max_len=1024 $(ARGS) || exit 1; done

test-clients: PYTHON_FOR_RUN = $(CLIENTS_PYTHON)
test-clients: extension build/clients/.complete
	@$(RUN) pytest test/clients $(ARGS)

test-package: nvcc
	@$(RUN) pytest test/package $(ARGS)

fixtures: extension
	@$(RUN) fixtures.write

start: extension
	@$(RUN) harness.server start

psql: extension
	@$(RUN) harness.server psql $(ARGS)

stop:
	@if [ -L $(OBJ_DIR)/server ]; then $(RUN) harness.server stop $(ARGS); \
	else echo "No server is running."; fi

bench: extension $(BENCH_CLIENT)
	@$(RUN) bench $(ARGS)

bench-busy bench-classes bench-engine bench-inserts bench-planning bench-survey: bench-%: extension
	@$(RUN) bench.$* $(ARGS)

bench-busy bench-classes bench-survey: $(BENCH_CLIENT)
bench-engine: engine-program

bundle: unit-programs engine-program $(BENCH_CLIENT)
	@$(RUN) bundle.pack build/ann-bundle.pyz

# ann goes into a staging folder, which the harness lays over a copy of the installation. That
# needs no right to write to the installation, and leaves its other clusters alone.
extension: $(TOOLS)
	@echo "Building ann for $(call pg_config,version)"
	@rm -rf $(OBJ_DIR)/stage
	@+$(BUILD) all install DESTDIR=$(abspath $(OBJ_DIR))/stage

unit-programs: extension
	@+$(BUILD) unit

engine-program: extension
	@+$(BUILD) $(OBJ_DIR)/bench-engine

$(BENCH_CLIENT): $(wildcard test/bench/client/*.[ch]) $(TOOLS)
	@mkdir -p $(@D)
	@PATH="$$PATH:$(call pg_config,bindir)" $(call pg_config,cc) -std=c23 -D_GNU_SOURCE -O2 -pthread \
		-Wall -Wextra $(WERROR) -isystem $(call pg_config,includedir) $(filter %.c,$^) \
		-L$(call pg_config,libdir) -Wl,-rpath,$(call pg_config,libdir) -lpq -o $@

CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) \
	$(MAMBA_EXE) $(CONDA_EXE))
# Some versions of conda take the file's "nodefaults" for a channel, so only its packages are used.
ENV_PACKAGES = $(patsubst postgresql=%,postgresql=$*, \
	$(shell sed -n '/^dependencies:/,$$ s/^  - //p' environment.yml))
# conda-forge has no psycopg for libpq 16, so that one comes from PyPI.
USES_PIP = $(filter 16,$*)

$(CURDIR)/build/env%/.complete: environment.yml
	$(if $(CONDA),,$(error Install micromamba, mamba or conda, and a private PostgreSQL is set up \
		under build/. Or install PostgreSQL 16, 17 or 18 with its server headers, pgvector and \
		OpenBLAS, and name it with PG_CONFIG=/path/to/pg_config))
	@echo "Installing PostgreSQL $* and pgvector into build/env$* (once; about 1.5 GB)"
	@rm -rf $(@D)
	@mkdir -p build
	@$(CONDA) create -y -p $(@D) --override-channels -c conda-forge pip \
		$(filter-out $(if $(USES_PIP),psycopg),$(ENV_PACKAGES)) \
		> $(@D).log 2>&1 || { tail -n 40 $(@D).log; exit 1; }
	@$(if $(USES_PIP),$(@D)/bin/python -m pip install -q 'psycopg[binary]')
	@touch $@

# The check comes first, so that an installation that will not do is reported at once.
build/venv/.complete:
	@+$(BUILD) check-tools
	@echo "Installing Python packages into build/venv (once)"
	python3 -m venv $(@D)
	$(@D)/bin/pip install -q h5py matplotlib mypy numpy 'psycopg[binary]' pytest-xdist ruff
	@touch $@

# NVIDIA's own wheels. Before 13.4, nvcc refuses GCC 16.
nvcc: build/nvcc/.complete
build/nvcc/.complete: | $(TOOLS)
	@echo "Installing the CUDA compiler into build/nvcc (once)"
	@rm -rf $(@D) $(@D)-wheels
	@$(PYTHON) -m pip install -q --root-user-action=ignore --target $(@D)-wheels \
		'nvidia-cuda-nvcc>=13.4,<14' 'nvidia-cuda-runtime>=13.4,<14' nvidia-cuda-cccl
	@mv $(@D)-wheels/nvidia/cu13 $(@D)
	@rm -r $(@D)-wheels
	@touch $@

build/clients/.complete: examples/requirements.txt | $(TOOLS)
	@echo "Installing the examples' Python packages into build/clients (once; about 400 MB)"
	@$(PYTHON) -m venv --clear $(@D)
	@$(CLIENTS_PYTHON) -m pip install -q --no-compile -r $< pytest pyyaml
	@touch $@

FILES ?= $(shell find src cuda test examples contrib -type f \( -name '*.[ch]' -o -name '*.cu' \
	-o -name '*.cuh' -o -name '*.py' \) 2>/dev/null | sort)
LINT_C = $(filter %.c,$(FILES))
LINT_PYTHON = $(filter %.py,$(FILES))
# Tests have no annotations, and the client libraries are not installed beside mypy.
UNTYPED = test/cluster/% test/clients/% test/package/test_% examples/% contrib/%
LINT_TYPED = $(filter-out $(UNTYPED),$(LINT_PYTHON))
LINT_LAYOUT = $(filter %.c %.h %.cu %.cuh,$(FILES))
LINT_FLAGS = -std=gnu23 -D_GNU_SOURCE -Isrc -fopenmp -Wall -Wextra -Wno-unused-parameter \
	-isystem $(call pg_config,includedir) -isystem $(call pg_config,includedir-server) \
	-idirafter .ci/include
LINTERS = lint-clang-format lint-clang-tidy lint-cppcheck lint-ruff lint-mypy

# Every linter runs, so that one pass shows all findings.
lint: $(TOOLS)
	@+$(MAKE) --no-print-directory -sk -f dev.mk $(LINTERS)

lint-clang-format:
	@$(if $(LINT_LAYOUT),clang-format-$(LLVM_VERSION) --dry-run --Werror $(LINT_LAYOUT))

lint-clang-tidy:
	@$(if $(LINT_C),echo $(LINT_C) | xargs -n1 | xargs -P$(JOBS) -I{} \
		clang-tidy-$(LLVM_VERSION) --quiet {} -- $(LINT_FLAGS) -fno-caret-diagnostics)

lint-cppcheck:
	@$(if $(LINT_C),PATH="$(dir $(PYTHON)):$$PATH" \
		cppcheck --quiet -j$(JOBS) --error-exitcode=1 --std=c23 --inline-suppr \
		--enable=warning$(comma)performance$(comma)portability --library=posix -Isrc \
		--include=.ci/cppcheck.h -D__x86_64__ -D__GNUC__ $(LINT_C))

lint-ruff:
	@$(if $(LINT_PYTHON),$(PYTHON) -m ruff check -q $(LINT_PYTHON))
	@$(if $(LINT_PYTHON),$(PYTHON) -m ruff format -q --check $(LINT_PYTHON))

lint-mypy:
	@$(if $(LINT_TYPED),$(PYTHON) -m mypy --no-error-summary $(LINT_TYPED))

comma = ,

.PHONY: demo test test-clients test-package start psql stop bench bundle lint extension \
	test-sanitized test-threads fuzz bench-inserts bench-planning bench-survey old-extension \
	bench-engine engine-program fixtures unit-programs nvcc $(LINTERS)
