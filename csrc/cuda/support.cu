// Whether this library can run here. Both functions give null, or the CUDA runtime's reason.
#include "common.cuh"

namespace normops::cuda {
namespace {

__global__ void nothing() {}

}  // namespace

// The runtime that nvcc links in refuses a driver of an older major version. This creates no context.
NORMOPS_EXPORT const char* normops_cuda_check_driver() {
  int devices = 0;
  return message(cudaGetDeviceCount(&devices));
}

// A card needs machine code of its own kind, or PTX that the driver is new enough to compile.
NORMOPS_EXPORT const char* normops_cuda_check_device(int device) {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaSetDevice(device);
  return message(status == cudaSuccess ? cudaFuncGetAttributes(&attributes, nothing) : status);
}

}  // namespace normops::cuda
