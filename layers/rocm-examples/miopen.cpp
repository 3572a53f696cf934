#include "example.h"
#include <miopen/miopen.h>

int main() {
    float *x = on_gpu(-5), *y = on_gpu(0), one = 1, zero = 0;
    miopenHandle_t handle;
    miopenTensorDescriptor_t shape;
    miopenActivationDescriptor_t absolute;
    TRY(miopenCreate(&handle));
    TRY(miopenCreateTensorDescriptor(&shape));
    TRY(miopenSet4dTensorDescriptor(shape, miopenFloat, 1, 1, 1, 1));
    TRY(miopenCreateActivationDescriptor(&absolute));
    TRY(miopenSetActivationDescriptor(absolute, miopenActivationABS, 0, 0, 0));
    TRY(miopenActivationForward(handle, absolute, &one, shape, x, &zero, shape, y));
    return expect(y, 5);
}
