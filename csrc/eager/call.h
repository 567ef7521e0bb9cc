// What is known about one kind of call, and its backward. It holds no maths: it runs a plan, or asks Python.
#pragma once

#include <c10/core/SafePyObject.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/utils/pybind.h>

#include <mutex>
#include <unordered_map>

#include "key.h"
#include "plan.h"

namespace normops::eager {

struct BackwardPlan {
  std::shared_ptr<Plan> plan;  // null if Python must do it
  std::vector<int> sources;    // the slot of each input's gradient, or -1
  size_t gradients = 0;        // how many gradients the plan takes before the saved tensors
};

class Call {
 public:
  Call(std::shared_ptr<Plan> forward, std::string node_name, std::vector<bool> differentiable, std::vector<int> saved,
       py::object python)
      : forward(std::move(forward)),
        node_name(std::move(node_name)),
        differentiable(std::move(differentiable)),
        saved_slots(std::move(saved)),
        python(python.release().ptr(), getPyInterpreter()) {}

  const std::shared_ptr<Plan> forward;
  const std::string node_name;             // empty for a registered op, which has no autograd
  const std::vector<bool> differentiable;  // for each result; the results are the plan's first outputs
  const std::vector<int> saved_slots;
  const c10::SafePyObject python;  // runtime/replay.py's _Backward

  // The gradient of each input that `needs` one.
  std::vector<at::Tensor> backward(std::vector<at::Tensor> grads, Slots saved, c10::ArrayRef<bool> needs,
                                   const Numbers& numbers, c10::Device device) {
    const auto found = at::GradMode::is_enabled() ? nullptr : find_plan(grads, saved, needs, numbers);
    std::vector<at::Tensor> results(needs.size());
    if (!found || !found->plan) {
      const py::gil_scoped_acquire gil;
      const auto given = ask_python("run", grads, saved, needs, numbers).cast<std::vector<std::optional<at::Tensor>>>();
      for (size_t i = 0; i < given.size(); ++i) results[i] = given[i].value_or(at::Tensor());
      return results;
    }
    grads.resize(found->gradients);
    Slots slots(std::make_move_iterator(grads.begin()), std::make_move_iterator(grads.end()));
    slots.append(std::make_move_iterator(saved.begin()), std::make_move_iterator(saved.end()));
    found->plan->run(slots, numbers, device);
    for (size_t i = 0; i < found->sources.size(); ++i) {
      if (needs[i] && found->sources[i] >= 0) results[i] = slots[found->sources[i]];
    }
    return results;
  }

 private:
  py::object ask_python(const char* method, c10::ArrayRef<at::Tensor> grads, const Slots& saved,
                        c10::ArrayRef<bool> needs, const Numbers& numbers) const {
    const py::handle object(python.ptr(getPyInterpreter()));
    try {
      return object.attr(method)(grads.vec(), c10::ArrayRef<at::Tensor>(saved).vec(),
                                 std::vector<bool>(needs.begin(), needs.end()),
                                 std::vector<std::optional<double>>(numbers.begin(), numbers.end()));
    } catch (py::error_already_set& error) {
      error.restore();  // the engine carries a python_error, with its type, to the caller of backward()
      python_error carried;
      carried.persist();
      throw carried;
    }
  }

  // Hooks may hand back saved tensors of another layout, so these are in the key too.
  std::shared_ptr<const BackwardPlan> find_plan(c10::ArrayRef<at::Tensor> grads, const Slots& saved,
                                                c10::ArrayRef<bool> needs, const Numbers& numbers) {
    Key key;
    bool plain = key.add_thread_state();
    for (const auto& tensor : grads) plain = plain && key.add_tensor(tensor);
    for (const auto& tensor : saved) plain = plain && key.add_tensor(tensor);
    if (!plain) return nullptr;
    int64_t bits = 0;
    for (const bool need : needs) bits = 2 * bits + need;
    key.add(bits);
    {
      const std::lock_guard lock(mutex_);
      if (const auto found = backwards_.find(key); found != backwards_.end()) return found->second;
    }
    auto made = std::make_shared<BackwardPlan>();
    {
      const py::gil_scoped_acquire gil;
      if (const py::object answer = ask_python("plan", grads, saved, needs, numbers); !answer.is_none()) {
        std::tie(made->plan, made->sources, made->gradients) =
            answer.cast<std::tuple<std::shared_ptr<Plan>, std::vector<int>, size_t>>();
      }
    }
    decltype(backwards_)::node_type dropped;  // destroying a plan takes the GIL, so that waits for the unlock
    const std::lock_guard lock(mutex_);
    if (backwards_.size() >= kMostBackwards) dropped = backwards_.extract(backwards_.begin());
    return backwards_.try_emplace(key, made).first->second;
  }

  static constexpr size_t kMostBackwards = 16;
  std::mutex mutex_;
  std::unordered_map<Key, std::shared_ptr<const BackwardPlan>, Key::Hash> backwards_;
};

}  // namespace normops::eager
