#include "example.h"

__global__ void square(float *x) { *x *= *x; }

int main() {
    float *x = on_gpu(3);
    square<<<1, 1>>>(x);
    TRY(hipGetLastError());
    return expect(x, 9);
}
