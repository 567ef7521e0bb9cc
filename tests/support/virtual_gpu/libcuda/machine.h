// The state of the two virtual devices, which the runtime API and the driver API share.
#pragma once

#include <cuda.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

namespace virtual_gpu {

inline int read_setting(const char* name, int default_value) {
  const char* text = std::getenv(name);
  return text && *text ? std::atoi(text) : default_value;
}

constexpr int kDeviceCount = 2;
// A device address is a host address with this bit set, so host code that dereferences one crashes.
constexpr uintptr_t kDeviceAddressTag = uintptr_t(1) << 60;
constexpr int kDefaultSharedBytes = 48 << 10;
constexpr double kLaunchMilliseconds = 0.003;  // the host's time in a real driver

inline const bool kHostOnly = read_setting("HOST_ONLY", 0);
inline const int kArch = read_setting("VIRTUAL_GPU_ARCH", 90);
inline const int kSmCount = read_setting("VIRTUAL_GPU_SM_COUNT", 4);
inline const int kMaxSharedBytes = kArch == 80 ? 166912 : kArch == 90 || kArch == 100 ? 232448 : 101376;

using Task = std::function<int()>;  // returns 0 on success
using Graph = std::vector<Task>;

struct Allocation {
  uintptr_t address;
  size_t size;
  int device;
};

struct LaunchRequest {
  const char* image;
  size_t image_size;
  void* stream;
  void** parameters;
  unsigned grid[3], thread_count, shared_bytes;
  int device;
  bool is_dependent;
};

// The maps are never destroyed, since torch frees memory while the process exits.
inline std::mutex mutex;                                          // guards both maps
inline auto& allocations = *new std::map<uintptr_t, Allocation>;  // by address
inline auto& captures = *new std::map<void*, Graph*>;             // by stream
inline std::atomic<bool> has_primary_context[kDeviceCount];
inline thread_local int context_device = -1;  // the device whose context is current, or -1

// Python's callbacks. The first returns the ID of a task that runs the kernel. Both return -1 on failure.
inline int (*register_launch)(const LaunchRequest* request) = [](const LaunchRequest*) { return -1; };
inline int (*run_task)(int task_id);

inline int get_current_device() { return context_device < 0 ? 0 : context_device; }

// The runtime API does this implicitly, and the driver API does not.
inline void bind_context() {
  context_device = get_current_device();
  has_primary_context[context_device] = true;
}

inline double get_milliseconds() {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// All that a launch does under HOST_ONLY.
inline void wait_for_launch() {
  const double end = get_milliseconds() + kLaunchMilliseconds;
  while (get_milliseconds() < end) continue;
}

inline const Allocation* find_allocation(uintptr_t address) {
  const std::lock_guard guard(mutex);
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  const Allocation& allocation = std::prev(next)->second;
  return address < allocation.address + allocation.size ? &allocation : nullptr;
}

inline Graph* find_capture(void* stream) {
  const std::lock_guard guard(mutex);
  const auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

// Run a task now or, if the stream is being captured, at each replay of its graph.
inline int submit_task(void* stream, Task task) {
  Graph* graph = find_capture(stream);
  if (!graph) return task();
  graph->push_back(std::move(task));
  return 0;
}

// The runtime's cudaDeviceAttr has the same values as the driver's CUdevice_attribute.
inline int get_device_attribute(int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return kDefaultSharedBytes;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2000000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return kSmCount;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return kArch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return kArch % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return kMaxSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return kMaxSharedBytes + 1024;
    default: return 0;
  }
}

// Return a value through an output parameter. Both APIs use 0 for success.
template <typename Status, typename T>
Status write_output(T* output, std::type_identity_t<T> value) {
  *output = value;
  return Status(0);
}

}  // namespace virtual_gpu
