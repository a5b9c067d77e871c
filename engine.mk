# Everything that is built without PostgreSQL's headers: the engine and its devices.
# Needs CC and OBJ_DIR. NATIVE_CPPFLAGS and NATIVE_LDFLAGS say where OpenBLAS is.

NATIVE_CFLAGS = -std=c23 -D_GNU_SOURCE -Isrc -O3 -g -fPIC -fopenmp -pthread -fno-math-errno \
	$(WARNINGS) $(SANITIZE) $(NATIVE_CPPFLAGS)
NATIVE_LIBS = $(NATIVE_LDFLAGS) -lopenblas -ldl -lm
WARNINGS = -Wall -Wextra -Wshadow -Wmissing-prototypes -Wvla $(WERROR)

native_objects = $(patsubst %.c,$(OBJ_DIR)/%.o,$(1))

# What unit tests link with too.
ENGINE_LIBRARY = $(OBJ_DIR)/libann-engine.a
ENGINE_SOURCES = $(filter-out src/engine/server/%, \
	$(wildcard src/protocol/*.c src/cpu/*.c src/engine/*.c src/engine/*/*.c))
ENGINE = $(OBJ_DIR)/ann-engine

$(OBJ_DIR)/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(NATIVE_CFLAGS) -MMD -MP -c $< -o $@

$(ENGINE_LIBRARY): $(call native_objects,$(ENGINE_SOURCES))
	rm -f $@
	$(AR) rcs $@ $^

$(ENGINE): $(call native_objects,$(wildcard src/engine/server/*.c)) $(ENGINE_LIBRARY)
	$(CC) $(NATIVE_CFLAGS) $^ $(NATIVE_LIBS) -o $@

$(OBJ_DIR)/bench-engine: $(call native_objects,test/bench/engine/main.c) $(ENGINE_LIBRARY)
	$(CC) $(NATIVE_CFLAGS) $^ $(NATIVE_LIBS) -o $@

# sudo changes PATH, and "sudo make install" must still find what "make" found.
NVCC ?= $(or $(shell command -v nvcc),$(wildcard /usr/local/cuda/bin/nvcc))
CUDA_ARCHS ?= 80 86 90a
# Newer cards compile this. A letter would tie it to one generation.
CUDA_PTX = compute_$(patsubst %a,%,$(lastword $(CUDA_ARCHS)))
CUDA_DIR = build/cuda
CUDA_LIBRARY = $(CUDA_DIR)/ann-cuda.so
# C++20 is the newest that nvcc has throughout CUDA 12 and 13.
CUDA_FLAGS = -std=c++20 -Isrc -O3 -lineinfo -Xcompiler -fPIC,-fvisibility=hidden,-Wall,-Wextra \
	$(if $(WERROR),-Werror all-warnings) \
	$(foreach arch,$(CUDA_ARCHS),-gencode arch=compute_$(arch),code=sm_$(arch)) \
	-gencode arch=$(CUDA_PTX),code=$(CUDA_PTX)

$(CUDA_DIR)/%.o: cuda/%.cu
	@mkdir -p $(@D)
	$(NVCC) $(CUDA_FLAGS) -MMD -MP -c $< -o $@

# A row must get the same key wherever a walk scores it, so the compiler may not choose what to fuse.
$(CUDA_DIR)/walk.o $(CUDA_DIR)/resident.o: CUDA_FLAGS += -fmad=false

$(CUDA_DIR)/status.o: src/protocol/status.c
	@mkdir -p $(@D)
	$(CC) -std=c23 -Isrc -O2 -fPIC -MMD -MP -c $< -o $@

# The CUDA runtime is linked statically, so a host needs only the driver.
$(CUDA_LIBRARY): $(patsubst cuda/%.cu,$(CUDA_DIR)/%.o,$(wildcard cuda/*.cu)) $(CUDA_DIR)/status.o \
		cuda/exports.map
	$(NVCC) $(CUDA_FLAGS) -shared $(filter %.o,$^) -Xlinker --version-script=cuda/exports.map -o $@

# Two benchmarks: every device operation, and the methods of top-k selection.
$(CUDA_DIR)/kernels: $(call native_objects,test/bench/kernels/main.c src/engine/gpu.c \
		src/protocol/status.c) | $(CUDA_LIBRARY)
	$(CC) $(NATIVE_CFLAGS) $^ -ldl -lm -o $@

$(CUDA_DIR)/selection: test/bench/kernels/selection.cu $(wildcard cuda/*.cuh)
	@mkdir -p $(@D)
	$(NVCC) $(CUDA_FLAGS) $< -o $@

-include $(shell find $(OBJ_DIR) $(CUDA_DIR) -name '*.d' 2>/dev/null)
