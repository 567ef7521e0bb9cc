// The functions that driver.py calls.
#include "machine.h"

using namespace virtual_gpu;

extern "C" {

void virtual_gpu_set_callbacks(decltype(register_launch) register_callback, decltype(run_task) run_callback) {
  register_launch = register_callback;
  run_task = run_callback;
}

void virtual_gpu_submit_task(void* stream, int task_id) {
  submit_task(stream, [=] { return run_task(task_id); });
}

bool virtual_gpu_is_capturing(void* stream) { return find_capture(stream); }
const Allocation* virtual_gpu_find_allocation(uintptr_t address) { return find_allocation(address); }
void virtual_gpu_wait_for_launch() { wait_for_launch(); }
}
