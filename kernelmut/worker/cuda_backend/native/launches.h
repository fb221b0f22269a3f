// Declares what the host code of a split extension calls in place of CUDA's own launch.
#pragma once
#include <cuda_runtime.h>

namespace kernelmut {

// Which edit of the launch sizes is active, or 0 for none.
extern int variant;

// Takes what stood between <<< and >>>. It returns false, so that `configure(...) ? (void)0 : stub(...)` calls the stub.
bool configure(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr);

void launch_named(const char* name, void** arguments);

// GCC spells out the kernel and its template arguments in this string, which is all that NVRTC needs to find it.
template <auto Kernel>
const char* name_of() {
    return __PRETTY_FUNCTION__;
}

template <auto Kernel, class... Parameters>
void launch(Parameters&... parameters) {
    void* arguments[] = {const_cast<void*>(static_cast<const volatile void*>(&parameters))..., nullptr};
    launch_named(name_of<Kernel>(), arguments);
}

}  // namespace kernelmut
