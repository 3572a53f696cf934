// Runs one kernel and checks its result. Exits with 2 if there is no GPU, and with 1 on any other fault.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
typedef hipDeviceProp_t Properties;
#else
#define GPU(name) cuda##name
typedef cudaDeviceProp Properties;
#endif

enum { COUNT = 256 };

__global__ void square(int *values) { values[threadIdx.x] = threadIdx.x * threadIdx.x; }

static void check(GPU(Error_t) error) {
    if (error != GPU(Success)) {
        fprintf(stderr, "gpu-hello: built for %s: %s\n", TARGET, GPU(GetErrorString)(error));
        exit(1);
    }
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--target") == 0) {
        puts(TARGET);
        return 0;
    }

    int devices = 0;
    GPU(Error_t) error = GPU(GetDeviceCount)(&devices);
    if (error != GPU(Success) || devices == 0) {
        fprintf(stderr, "gpu-hello: no GPU found (built for %s): %s\n", TARGET, GPU(GetErrorString)(error));
        return 2;
    }

    Properties properties;
    int *on_device, values[COUNT];
    check(GPU(GetDeviceProperties)(&properties, 0));
    check(GPU(Malloc)(&on_device, sizeof values));
    square<<<1, COUNT>>>(on_device);
    check(GPU(GetLastError)());
    check(GPU(Memcpy)(values, on_device, sizeof values, GPU(MemcpyDeviceToHost)));
    for (int i = 0; i < COUNT; i++) {
        if (values[i] != i * i) {
            fprintf(stderr, "gpu-hello: the GPU says that %d squared is %d\n", i, values[i]);
            return 1;
        }
    }
    printf("Hello from %s, with code for %s\n", properties.name, TARGET);
    return 0;
}
