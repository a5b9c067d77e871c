# These goals run against a private server; dev.mk calls back here to build the extension.
DEV_GOALS = demo test test-clients test-package test-sanitized test-threads fuzz \
	fixtures start stop psql bundle bench bench-busy bench-classes bench-engine bench-inserts \
	bench-planning bench-survey lint nvcc

ifneq ($(filter $(DEV_GOALS),$(MAKECMDGOALS)),)
include dev.mk
else ifeq ($(MAKECMDGOALS),dist)
include package.mk
else

PG_CONFIG ?= pg_config
PG_MAJOR := $(shell $(PG_CONFIG) --version 2>/dev/null | sed -E 's/^[^0-9]*([0-9]+).*/\1/')
USE_DEMO = Name another with PG_CONFIG=..., or run "make demo", which sets up a private PostgreSQL

ifeq ($(filter 16 17 18,$(PG_MAJOR)),)
$(error ann needs PostgreSQL 16, 17 or 18, but $(PG_CONFIG) is \
	$(if $(PG_MAJOR),version $(PG_MAJOR),missing). $(USE_DEMO))
endif
ifeq ($(wildcard $(shell $(PG_CONFIG) --includedir-server)/postgres.h),)
$(error The PostgreSQL of $(PG_CONFIG) has no server headers. $(USE_DEMO))
endif

OBJ_DIR ?= build/pg$(PG_MAJOR)

EXTENSION = ann
DATA = $(wildcard sql/ann--*.sql)
REGRESS = $(basename $(notdir $(filter-out $(DATA),$(sort $(wildcard sql/*.sql)))))
REGRESS_OPTS = --outputdir=$(OBJ_DIR)/regress --load-extension=vector --load-extension=ann
PG_CPPFLAGS = -Isrc
PG_CFLAGS = -std=gnu23 -Wno-declaration-after-statement $(WERROR) $(SANITIZE)
EXTRA_CLEAN = $(OBJ_DIR) build/cuda

# A conda installation brings the compiler that its PGXS names, and OpenBLAS.
export PATH := $(PATH):$(shell $(PG_CONFIG) --bindir)
NATIVE_CPPFLAGS = -isystem $(includedir)
NATIVE_LDFLAGS = $(LDFLAGS)

PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)
include engine.mk

# Objects stay out of the source tree, so builds for several servers can stand side by side.
MODULE = $(OBJ_DIR)/ann$(DLSUFFIX)
MODULE_OBJECTS = $(call native_objects,$(wildcard src/pg/*.c src/pg/*/*.c src/protocol/*.c))

$(OBJ_DIR)/src/pg/%.o: src/pg/%.c
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(CFLAGS_SL) $(CFLAGS_SL_MODULE) $(CPPFLAGS) -g -MMD -MP -c $< -o $@

$(MODULE): $(MODULE_OBJECTS)
	$(CC) $(CFLAGS) -shared $^ $(LDFLAGS) $(LDFLAGS_SL) -lm -o $@

BINARIES = $(MODULE) $(ENGINE) $(if $(NVCC),$(CUDA_LIBRARY))

all: $(BINARIES)
ifeq ($(NVCC),)
	@echo "nvcc was not found, so ann is built with the CPU device alone."
endif

$(MODULE_OBJECTS) $(call native_objects,$(ENGINE_SOURCES)) $(CUDA_DIR)/status.o: | check-tools
check-tools:
	@[ "$$($(CC) -dumpversion | cut -d. -f1)" -ge 16 ] 2>/dev/null || \
		{ echo "ann needs GCC 16 or later, which $(CC) is not. Name it with CC=..." >&2; exit 1; }
	@echo '#include <cblas.h>' | $(CC) $(NATIVE_CPPFLAGS) -E - >/dev/null || \
		{ echo "ann needs OpenBLAS (on Debian, libopenblas-dev)." >&2; exit 1; }

install: install-binaries
install-binaries: $(BINARIES)
	$(MKDIR_P) '$(DESTDIR)$(pkglibdir)'
	$(INSTALL_SHLIB) $^ '$(DESTDIR)$(pkglibdir)/'

uninstall: uninstall-binaries
uninstall-binaries:
	rm -f $(addprefix '$(DESTDIR)$(pkglibdir)'/,$(notdir $(MODULE) $(ENGINE) $(CUDA_LIBRARY)))

# Each folder of test/unit is one program.
define unit_program
unit: $(OBJ_DIR)/unit/$(1)
$(OBJ_DIR)/unit/$(1): $(call native_objects,$(wildcard test/unit/$(1)/*.c)) $(ENGINE_LIBRARY)
	@mkdir -p $$(@D)
	$$(CC) $$(NATIVE_CFLAGS) $$^ $$(NATIVE_LIBS) -o $$@
endef
$(foreach folder,$(sort $(dir $(wildcard test/unit/*/*.c))), \
	$(eval $(call unit_program,$(notdir $(folder:/=)))))

unit: $(OBJ_DIR)/unit/stand-in.so
$(OBJ_DIR)/unit/stand-in.so: $(OBJ_DIR)/test/stand_in/device.o $(ENGINE_LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(NATIVE_CFLAGS) -shared -Wl,-Bsymbolic $^ $(NATIVE_LIBS) -o $@

$(OBJ_DIR)/fuzz-%: $(OBJ_DIR)/test/fuzz/%.o $(ENGINE_LIBRARY) \
		$(call native_objects,$(filter-out %/main.c,$(wildcard src/engine/server/*.c)))
	$(CC) $(NATIVE_CFLAGS) -fsanitize=fuzzer $(filter %.o,$^) $(ENGINE_LIBRARY) $(NATIVE_LIBS) -o $@

include package.mk

.PHONY: check-tools install-binaries uninstall-binaries unit
endif
