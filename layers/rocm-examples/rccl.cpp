#include "example.h"
#include <rccl/rccl.h>

int main() {
    float *x = on_gpu(7), *sum = on_gpu(0);
    ncclComm_t ranks;
    TRY(ncclCommInitAll(&ranks, 1, nullptr));
    TRY(ncclAllReduce(x, sum, 1, ncclFloat, ncclSum, ranks, nullptr));
    TRY(hipDeviceSynchronize());
    return expect(sum, 7);
}
