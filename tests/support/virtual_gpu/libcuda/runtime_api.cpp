// The CUDA runtime API, through which torch manages devices, memory, streams, events and graphs.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>

#include "machine.h"

using namespace virtual_gpu;

namespace {

constexpr size_t kMemoryBytes = size_t(16) << 30;
constexpr size_t kAlignment = 512;
constexpr size_t kMaxPoisonedBytes = 32 << 20;

cudaError_t succeed_with(auto* output, auto value) { return write_output<cudaError_t>(output, value); }
void* get_host_address(const void* address) { return reinterpret_cast<void*>(uintptr_t(address) & ~kDeviceAddressTag); }
double& get_timestamp(cudaEvent_t event) { return *reinterpret_cast<double*>(event); }
CUresult report_unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

// A transfer within device memory is a launch, so it has no effect under HOST_ONLY.
cudaError_t submit_transfer(cudaStream_t stream, bool is_on_device, std::function<void()> transfer) {
  bind_context();
  if (kHostOnly && is_on_device) {
    wait_for_launch();
    return cudaSuccess;
  }
  return cudaError_t(submit_task(stream, [=] {
    transfer();
    return 0;
  }));
}

}  // namespace

extern "C" {

// Devices.

cudaError_t cudaGetDeviceCount(int* count) { return succeed_with(count, kDeviceCount); }
cudaError_t cudaGetDevice(int* device) { return succeed_with(device, get_current_device()); }
cudaError_t cudaDriverGetVersion(int* version) { return succeed_with(version, CUDA_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) { return succeed_with(can_access, 0); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device >= kDeviceCount) return cudaErrorInvalidDevice;
  context_device = device;
  bind_context();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return succeed_with(value, get_device_attribute(attribute));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* output, int) {
  cudaDeviceProp properties{.name = "virtual GPU"};
  properties.major = kArch / 10;
  properties.minor = kArch % 10;
  properties.multiProcessorCount = kSmCount;
  properties.totalGlobalMem = kMemoryBytes;
  properties.l2CacheSize = 1 << 20;
  properties.warpSize = 32;
  properties.sharedMemPerBlock = kDefaultSharedBytes;
  properties.sharedMemPerBlockOptin = kMaxSharedBytes;
  properties.sharedMemPerMultiprocessor = get_device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  properties.regsPerBlock = properties.regsPerMultiprocessor = 65536;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxThreadsPerBlock = properties.maxThreadsDim[0] = properties.maxThreadsDim[1] = 1024;
  properties.maxThreadsDim[2] = 64;
  properties.maxGridSize[0] = INT32_MAX;
  properties.maxGridSize[1] = properties.maxGridSize[2] = UINT16_MAX;
  return succeed_with(output, properties);
}

cudaError_t cudaDeviceSynchronize() {
  bind_context();
  const std::lock_guard guard(mutex);
  return captures.empty() ? cudaSuccess : cudaErrorStreamCaptureUnsupported;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  void* symbol = dlsym(RTLD_DEFAULT, name);
  return succeed_with(function, symbol ? symbol : reinterpret_cast<void*>(report_unsupported));
}

// Memory.

cudaError_t cudaMalloc(void** output, size_t size) {
  bind_context();
  void* memory = std::aligned_alloc(kAlignment, (size + kAlignment - 1) / kAlignment * kAlignment);
  if (!memory) return cudaErrorMemoryAllocation;
  if (size <= kMaxPoisonedBytes && !kHostOnly) std::memset(memory, 0xff, size);  // NaN in every float format
  const uintptr_t address = uintptr_t(memory) | kDeviceAddressTag;
  const std::lock_guard guard(mutex);
  allocations[address] = {.address = address, .size = size, .device = context_device};
  return succeed_with(output, reinterpret_cast<void*>(address));
}

cudaError_t cudaFree(void* address) {
  bind_context();
  const std::lock_guard guard(mutex);
  allocations.erase(uintptr_t(address));
  std::free(get_host_address(address));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return succeed_with(address, std::malloc(size)); }

cudaError_t cudaFreeHost(void* address) {
  std::free(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const Allocation* allocation = find_allocation(uintptr_t(address));
  *attributes = {.type = allocation ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
                 .device = allocation ? allocation->device : -1};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  const bool is_on_device = uintptr_t(target) & uintptr_t(source) & kDeviceAddressTag;
  return submit_transfer(stream, is_on_device,
                         [=] { std::memmove(get_host_address(target), get_host_address(source), size); });
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return submit_transfer(stream, true, [=] { std::memset(get_host_address(target), value, size); });
}

cudaError_t cudaMemset(void* target, int value, size_t size) { return cudaMemsetAsync(target, value, size, nullptr); }

// Streams and events. Work has ended by the time that it is submitted, so nothing waits.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least_priority, int* greatest_priority) {
  *least_priority = 0;
  *greatest_priority = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  bind_context();
  return succeed_with(stream, cudaStream_t(new char));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  bind_context();
  return find_capture(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return succeed_with(event, cudaEvent_t(new double));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &get_timestamp(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  return succeed_with(&get_timestamp(event), get_milliseconds());
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return succeed_with(milliseconds, get_timestamp(end) - get_timestamp(start));
}

// Graphs. An executable graph is the captured graph itself, so neither is freed.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const std::lock_guard guard(mutex);
  captures[stream] = new Graph;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = cudaGraph_t(find_capture(stream));
  const std::lock_guard guard(mutex);
  captures.erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return succeed_with(status, find_capture(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependency_count) {
  if (id) *id = uintptr_t(find_capture(stream));
  if (graph) *graph = cudaGraph_t(find_capture(stream));
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return succeed_with(count, reinterpret_cast<Graph*>(graph)->size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return succeed_with(executable, cudaGraphExec_t(graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  for (const Task& task : *reinterpret_cast<Graph*>(executable)) {
    if (task()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
}
