#include "example.h"
#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>

int main() {
    cl_platform_id platform;
    cl_device_id gpu;
    if (clGetPlatformIDs(1, &platform, nullptr) ||
        clGetDeviceIDs(platform, CL_DEVICE_TYPE_GPU, 1, &gpu, nullptr))
        no_gpu();

    // A step that fails returns a null handle, which the next checked call refuses.
    const char *source = "kernel void square(global float *x) { *x *= *x; }";
    cl_context context = clCreateContext(nullptr, 1, &gpu, nullptr, nullptr, nullptr);
    cl_command_queue queue = clCreateCommandQueueWithProperties(context, gpu, nullptr, nullptr);
    cl_program program = clCreateProgramWithSource(context, 1, &source, nullptr, nullptr);
    TRY(clBuildProgram(program, 1, &gpu, nullptr, nullptr, nullptr));
    cl_kernel square = clCreateKernel(program, "square", nullptr);

    float x = 3;
    size_t items = 1;
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof x, &x, nullptr);
    TRY(clSetKernelArg(square, 0, sizeof buffer, &buffer));
    TRY(clEnqueueNDRangeKernel(queue, square, 1, nullptr, &items, nullptr, 0, nullptr, nullptr));
    TRY(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, sizeof x, &x, 0, nullptr, nullptr));
    std::printf("got %g, expected 9\n", x);
    return x != 9;
}
