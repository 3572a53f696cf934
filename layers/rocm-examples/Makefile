# Builds the examples in the current folder: make -f /usr/local/share/rocm-examples/Makefile
GPU_TARGET ?= native
VPATH := $(dir $(lastword $(MAKEFILE_LIST)))

all: hip opencl rocblas miopen rccl

opencl: LDLIBS = -lOpenCL
rocblas: LDLIBS = -lrocblas
miopen: LDLIBS = -lMIOpen
rccl: LDLIBS = -lrccl

%: %.cpp example.h
	hipcc -O1 --offload-arch=$(GPU_TARGET) $< -o $@ $(LDLIBS)
