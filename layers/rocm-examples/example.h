// Each example exits with 0 if its result is right, 1 if not, and 2 if there is no GPU.
#include <cstdio>
#include <cstdlib>
#include <hip/hip_runtime.h>

// Every one of these libraries answers 0 for success.
#define TRY(call)                                               \
    if (int status = static_cast<int>(call)) {                  \
        std::fprintf(stderr, "%s gave %d\n", #call, status);    \
        std::exit(1);                                           \
    }

[[noreturn]] inline void no_gpu() {
    std::fputs("no GPU found\n", stderr);
    std::exit(2);
}

// A number in the first GPU's memory.
inline float *on_gpu(float value) {
    int gpus = 0;
    if (hipGetDeviceCount(&gpus) != hipSuccess || gpus == 0) no_gpu();
    float *place;
    TRY(hipMalloc(&place, sizeof value));
    TRY(hipMemcpy(place, &value, sizeof value, hipMemcpyHostToDevice));
    return place;
}

inline int expect(const float *place, float wanted) {
    float found;
    TRY(hipMemcpy(&found, place, sizeof found, hipMemcpyDeviceToHost));
    std::printf("got %g, expected %g\n", found, wanted);
    return found != wanted;
}
