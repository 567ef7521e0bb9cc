// Launch a kernel that Triton compiled. The driver is opened at run time, so this builds with no CUDA toolkit.
#include <dlfcn.h>

#include <cstdint>
#include <type_traits>

#include "../kernel.h"

namespace normops::eager {
namespace {

struct Driver {
  int (*cuLaunchKernel)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared,
                        void* stream, void** parameters, void** extra);
  int (*cuCtxGetCurrent)(void** context);
  int (*cuCtxSetCurrent)(void* context);
  int (*cuDeviceGet)(int* device, int ordinal);
  int (*cuDevicePrimaryCtxRetain)(void** context, int device);
  int (*cuGetErrorString)(int status, const char** message);
  bool complete = true;

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    auto find = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(library ? dlsym(library, name) : nullptr);
      complete = complete && function;
    };
    find(cuLaunchKernel, "cuLaunchKernel");
    find(cuCtxGetCurrent, "cuCtxGetCurrent");
    find(cuCtxSetCurrent, "cuCtxSetCurrent");
    find(cuDeviceGet, "cuDeviceGet");
    find(cuDevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain");
    find(cuGetErrorString, "cuGetErrorString");
  }

  // A thread that has only taken memory from torch's cache has no context yet.
  int ensure_context(int ordinal) const {
    void* context = nullptr;
    int status = cuCtxGetCurrent(&context), device = 0;
    if (status || context) return status;
    if ((status = cuDeviceGet(&device, ordinal)) || (status = cuDevicePrimaryCtxRetain(&context, device)))
      return status;
    return cuCtxSetCurrent(context);
  }
};

// As backends/triton/launch.py packs it. `count` parameters follow, one to a word, each in the word's low bytes.
struct Header {
  void* function;
  int64_t programs, threads, shared, count;
};

constexpr int64_t kMostParameters = 128;

}  // namespace

NORMOPS_EXPORT const char* normops_launch_cubin(const void* words, void* stream, int device) {
  static const Driver driver;
  if (!driver.complete) return "cannot load the CUDA driver, libcuda.so.1";
  const auto* header = static_cast<const Header*>(words);
  if (header->count > kMostParameters) return "the kernel has too many parameters";
  auto* values = const_cast<int64_t*>(reinterpret_cast<const int64_t*>(header + 1));
  void* parameters[kMostParameters];
  for (int64_t i = 0; i < header->count; ++i) parameters[i] = values + i;
  int status = driver.ensure_context(device);
  if (!status) {
    status = driver.cuLaunchKernel(header->function, header->programs, 1, 1, header->threads, 1, 1, header->shared,
                                   stream, parameters, nullptr);
  }
  const char* message = nullptr;
  if (status && (driver.cuGetErrorString(status, &message) || !message)) return "unknown CUDA error";
  return message;
}

}  // namespace normops::eager
