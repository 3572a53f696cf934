// Runs one SYCL kernel, and asks oneCCL for its version.
#include <iostream>

#include <oneapi/ccl.hpp>
#include <sycl/sycl.hpp>

int main() {
    sycl::queue queue;
    int *answer = sycl::malloc_shared<int>(1, queue);
    queue.single_task([=] { *answer = 6 * 7; }).wait();

    auto version = ccl::get_library_version();
    std::cout << "oneCCL " << version.major << '.' << version.minor << '.' << version.update << ", answer " << *answer
              << " on " << queue.get_device().get_info<sycl::info::device::name>() << '\n';
    sycl::free(answer, queue);
}
