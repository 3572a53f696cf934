#include "example.h"
#include <rocblas/rocblas.h>

int main() {
    float *a = on_gpu(3), *b = on_gpu(4), *c = on_gpu(0), one = 1, zero = 0;
    rocblas_handle handle;
    TRY(rocblas_create_handle(&handle));
    rocblas_operation plain = rocblas_operation_none;
    TRY(rocblas_sgemm(handle, plain, plain, 1, 1, 1, &one, a, 1, b, 1, &zero, c, 1));
    return expect(c, 12);
}
