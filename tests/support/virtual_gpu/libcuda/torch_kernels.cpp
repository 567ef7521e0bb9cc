// Launches of torch's own kernels and of cuBLAS, which take the host's time and compute nothing.
// Without HOST_ONLY, operators.py runs torch's operators on the CPU, and only torch.cuda._sleep gets here.
#include <cuda_runtime_api.h>

#include "machine.h"

using namespace virtual_gpu;

namespace {

cudaError_t skip_launch() {
  wait_for_launch();
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return skip_launch(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return skip_launch(); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = kArch, .binaryVersion = kArch};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  return write_output<cudaError_t>(count, 2);
}

int cublasCreate_v2(void** handle) { return write_output<int>(handle, new char); }
int cublasGetMathMode(void*, int* mode) { return write_output<int>(mode, 0); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* count) {
  return write_output<int>(count, 1);
}

// These ignore their arguments, so they declare none.
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
int __cudaGetKernel() { return 0; }
int __cudaLaunchKernel() { return skip_launch(); }
int cublasDestroy_v2() { return 0; }
int cublasSetMathMode() { return 0; }
int cublasSetPointerMode_v2() { return 0; }
int cublasSetStream_v2() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasGemmEx() { return skip_launch(); }
int cublasGemmStridedBatchedEx() { return skip_launch(); }
int cublasLtMatmul() { return skip_launch(); }
int cublasSgemm_v2() { return skip_launch(); }
int cublasSgemmStridedBatched() { return skip_launch(); }
}
