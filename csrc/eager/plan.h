// A plan, as backends/plan.py made it: tensors to allocate, and steps to run on them. It knows nothing of norms.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/randint.h>
#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/SafePyObject.h>
#include <c10/util/SmallVector.h>

#include <bitset>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "../kernel.h"

namespace normops::eager {

// A call's tensors, and then the allocations. An absent tensor is undefined; a slot number of -1 stands for one.
using Slots = c10::SmallVector<at::Tensor, 24>;

// A call's run-time numbers, such as eps. Where the caller left one to its default, the plan's own value stands.
using Numbers = c10::SmallVector<std::optional<double>, 4>;

class Plan {
 public:
  // A step holds bare addresses, such as the handle of a kernel that Triton unloads when Python collects it.
  // `owner` is the Python object that keeps them valid.
  Plan(std::string name, size_t inputs, std::vector<int> outputs, c10::SafePyObject owner)
      : outputs(std::move(outputs)), name_(std::move(name)), inputs_(inputs), owner_(std::move(owner)) {}

  using Blanks = std::vector<std::pair<int, int>>;  // a word of a step, and what fills it at each run

  const std::vector<int> outputs;

  void allocate(std::vector<int64_t> shape, std::vector<int64_t> strides, at::ScalarType dtype) {
    allocations_.push_back({std::move(shape), std::move(strides), dtype});
  }
  // No step writes to this input. Its address is taken as const, so a copy-on-write storage stays shared.
  void mark_read_only(size_t slot) { read_only_.set(slot); }
  // Before anything else, fill this input's slot with one random integer below `limit`, from torch's generator.
  void draw(int slot, int64_t limit) { drawn_ = slot, limit_ = limit; }
  void copy(int target, int source) { steps_.push_back({nullptr, {}, {}, {}, target, source}); }
  // `addresses` lists the words that are the address of a slot's tensor, and `numbers` those that are a number.
  void launch(uintptr_t kernel, std::vector<int64_t> words, Blanks addresses, Blanks numbers) {
    for (const auto& [word, slot] : addresses) {
      TORCH_CHECK(size_t(word) < words.size() && size_t(slot) < inputs_ + allocations_.size(), name_, ": word ", word,
                  " cannot hold the address of slot ", slot);
    }
    for (const auto& blank : numbers) TORCH_CHECK(size_t(blank.first) < words.size(), name_, ": no word ", blank.first);
    steps_.push_back(
        {reinterpret_cast<Kernel>(kernel), std::move(words), std::move(addresses), std::move(numbers), -1, -1});
  }

  void run(Slots& slots, const Numbers& numbers, c10::Device device) const {
    TORCH_INTERNAL_ASSERT(slots.size() == inputs_);
    RECORD_FUNCTION(name_.c_str(), std::vector<c10::IValue>(slots.begin(), slots.end()));
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    c10::OptionalDeviceGuard on_device;
    void* stream = nullptr;
    if (!device.is_cpu()) {
      on_device.reset_device(device);
      stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device).native_handle();
    }
    if (drawn_ >= 0) slots[drawn_] = at::randint(limit_, {1}, at::TensorOptions(at::kLong).device(device));
    for (const auto& [shape, strides, dtype] : allocations_) {
      if (device.is_cpu()) slots.emplace_back(at::detail::empty_strided_cpu(shape, strides, dtype));
      else slots.push_back(at::empty_strided(shape, strides, at::TensorOptions(dtype).device(device)));
    }
    for (const Step& step : steps_) {
      if (!step.kernel) {
        step.source < 0 ? slots[step.target].zero_() : slots[step.target].copy_(slots[step.source]);
        continue;
      }
      c10::SmallVector<int64_t, 160> words(step.words.begin(), step.words.end());
      for (const auto& [word, slot] : step.addresses) {
        const bool is_read_only = size_t(slot) < read_only_.size() && read_only_[slot];
        words[word] = reinterpret_cast<int64_t>(is_read_only ? slots[slot].const_data_ptr() : slots[slot].data_ptr());
      }
      for (const auto& [word, index] : step.numbers) {
        TORCH_INTERNAL_ASSERT(size_t(index) < numbers.size());
        if (numbers[index]) std::memcpy(&words[word], &*numbers[index], sizeof(double));
      }
      const char* error = step.kernel(words.data(), stream, device.index());
      TORCH_CHECK(!error, name_, ": ", error);
    }
  }

 private:
  struct Allocation {
    std::vector<int64_t> shape, strides;
    at::ScalarType dtype;
  };
  struct Step {
    Kernel kernel;  // null for a copy
    std::vector<int64_t> words;
    Blanks addresses, numbers;
    int target, source;
  };

  std::string name_;
  size_t inputs_;
  c10::SafePyObject owner_;  // its destructor takes the GIL
  std::bitset<64> read_only_;
  int drawn_ = -1;
  int64_t limit_ = 0;
  std::vector<Allocation> allocations_;
  std::vector<Step> steps_;
};

}  // namespace normops::eager
