// The CUDA driver API, through which Triton, Inductor and normops load and launch kernels.
#include <elf.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <string>

#include "machine.h"

using namespace virtual_gpu;

namespace {

// A module has one function, with the same handle. It is never freed, so a launch after unloading is detected.
struct Module {
  std::string image;
  int device;
  bool is_loaded = true;
  int max_shared_bytes = kDefaultSharedBytes;
};

CUresult succeed_with(auto* output, auto value) { return write_output<CUresult>(output, value); }
CUcontext get_context(int device) { return CUcontext(uintptr_t(device + 1)); }

// A cubin is an ELF file that ends with its program headers or with its section headers.
size_t get_image_size(const void* image) {
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  return std::max(header.e_phoff + header.e_phentsize * header.e_phnum,
                  header.e_shoff + header.e_shentsize * header.e_shnum);
}

bool is_dependent_launch(const CUlaunchAttribute& attribute) {
  return attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
         attribute.value.programmaticStreamSerializationAllowed;
}

}  // namespace

extern "C" {

// Devices and contexts.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return succeed_with(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return succeed_with(count, kDeviceCount); }
CUresult cuDeviceGet(CUdevice* device, int index) { return succeed_with(device, index); }
CUresult cuCtxGetCurrent(CUcontext* context) { return succeed_with(context, get_context(context_device)); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return succeed_with(value, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return succeed_with(value, get_device_attribute(attribute));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  has_primary_context[device] = true;
  return succeed_with(context, get_context(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* is_active) {
  return succeed_with(is_active, has_primary_context[device].load());
}

CUresult cuCtxSetCurrent(CUcontext context) {
  context_device = int(uintptr_t(context)) - 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return context_device < 0 ? CUDA_ERROR_INVALID_CONTEXT : succeed_with(device, context_device);
}

CUresult cuGetErrorString(CUresult status, const char** message) {
  thread_local std::string text;
  text = "virtual GPU error " + std::to_string(status);
  return succeed_with(message, text.c_str());
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  return find_allocation(address) ? succeed_with(static_cast<CUdeviceptr*>(value), address) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return succeed_with(status, find_capture(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

// Modules and functions.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (context_device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  const std::string bytes(static_cast<const char*>(image), kHostOnly ? 0 : get_image_size(image));
  return succeed_with(module, CUmodule(new Module{.image = bytes, .device = context_device}));
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, std::string(std::istreambuf_iterator<char>(file), {}).data());
}

CUresult cuModuleUnload(CUmodule module) {
  reinterpret_cast<Module*>(module)->is_loaded = false;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return succeed_with(function, CUfunction(module));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return succeed_with(value, 1024);
  return succeed_with(value, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  // Triton probes for newer attributes, which these devices lack.
  if (attribute > CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    if (value > kMaxSharedBytes) return CUDA_ERROR_INVALID_VALUE;
    reinterpret_cast<Module*>(function)->max_shared_bytes = value;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Launches.

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  const auto& module = *reinterpret_cast<Module*>(function);
  if (context_device < 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (!module.is_loaded || module.device != context_device) return CUDA_ERROR_INVALID_HANDLE;
  const unsigned x = config->gridDimX, y = config->gridDimY, z = config->gridDimZ;
  if (!x || !y || !z || x > INT32_MAX || y > UINT16_MAX || z > UINT16_MAX) return CUDA_ERROR_INVALID_VALUE;
  if (int(config->sharedMemBytes) > module.max_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  if (kHostOnly) {
    wait_for_launch();
    return CUDA_SUCCESS;
  }
  const LaunchRequest request{
      .image = module.image.data(),
      .image_size = module.image.size(),
      .stream = config->hStream,
      .parameters = parameters,
      .grid = {x, y, z},
      .thread_count = config->blockDimX * config->blockDimY * config->blockDimZ,
      .shared_bytes = config->sharedMemBytes,
      .device = context_device,
      .is_dependent = std::any_of(config->attrs, config->attrs + config->numAttrs, is_dependent_launch)};
  const int task_id = register_launch(&request);
  if (task_id < 0 || submit_task(config->hStream, [=] { return run_task(task_id); })) return CUDA_ERROR_LAUNCH_FAILED;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
  const CUlaunchConfig config{grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}
}
