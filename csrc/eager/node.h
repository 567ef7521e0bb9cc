// The one autograd node of every replayed call.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "call.h"

namespace normops::eager {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;

// torch holds nodes by shared_ptr in some releases, and by intrusive_ptr in others.
using NodePointer = decltype(autograd::Edge::function);

class ReplayNode : public autograd::Node {
 public:
  // Joins the results to the graph, and saves what the backward needs. Autograd refuses to save a tensor that was made
  // under inference mode, so it gets a copy of one.
  template <class Pointer = NodePointer>
  static void attach(const std::shared_ptr<Call>& call, const Slots& slots, size_t inputs, const Numbers& numbers,
                     c10::Device device) {
    auto* node = new ReplayNode(call, numbers, device);
    Pointer owner;
    if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
      owner = Pointer(node, [](auto* dead) { deleteNode(dead); });  // unwinds a long graph without recursion
    } else {
      owner = Pointer::unsafe_steal_from_new(node);
    }
    autograd::edge_list edges(inputs);
    for (size_t i = 0; i < inputs; ++i) {
      if (slots[i].defined()) edges[i] = autograd::impl::gradient_edge(slots[i]);
    }
    node->set_next_edges(std::move(edges));
    for (size_t i = 0; i < call->differentiable.size(); ++i) {
      if (call->differentiable[i]) autograd::set_history(slots[call->forward->outputs[i]], owner);
      else node->add_input_metadata(undefined_input());
    }
    node->saved_.reserve(call->saved_slots.size());
    for (const int slot : call->saved_slots) {
      if (slot < 0) node->saved_.emplace_back();
      else if (slots[slot].is_inference()) node->saved_.emplace_back(slots[slot].clone(), false);
      else node->saved_.emplace_back(slots[slot], size_t(slot) >= inputs && slots[slot].requires_grad());
    }
  }

  std::string name() const override { return call_->node_name; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

  // Under compiled autograd, the graph breaks around this backward. The bound function keeps the call alive, so its
  // address names it for as long as a cached graph does.
  void compiled_args(compiled::CompiledNodeArgs& args) const override {
    args.collect(reinterpret_cast<uint64_t>(call_.get()));
    args.collect(saved_, true);
    for (const auto& number : numbers_) args.collect(number.value_or(0));
    for (const bool need : needs()) args.collect(need);
  }

  autograd::variable_list apply_with_saved(const autograd::variable_list& grads,
                                           compiled::SwapSavedVariables& swap) override {
    swap.before(saved_);
    const Slots saved = unpacked();
    compiled::PackedArgs packed;
    packed.pack(autograd::variable_list(saved.begin(), saved.end()));
    const auto arguments = std::move(packed).vec();
    auto function = [call = call_, needs = needs(), numbers = numbers_, device = device_](
                        const autograd::variable_list& grads, const std::vector<c10::IValue>& arguments) {
      const auto saved = compiled::PackedArgs(arguments).unpack<autograd::variable_list>();
      return call->backward(grads, Slots(saved.begin(), saved.end()), needs, numbers, device);
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const auto bound =
        compiler->bind_function(swap.get_py_compiler(), name(), function, {arguments[0].type()}, true, false);
    const auto metadata = compiled::get_input_metadata(next_edges());
    const auto results =
        compiler->call_function(swap.get_py_compiler(), "apply_functional", bound, grads, arguments,
                                compiled::IValuePacker<std::decay_t<decltype(metadata)>>::pack(metadata));
    swap.after(saved_);
    return results;
  }

 protected:
  autograd::variable_list apply(autograd::variable_list&& grads) override {
    return call_->backward(std::move(grads), unpacked(), needs(), numbers_, device_);
  }

 private:
  ReplayNode(std::shared_ptr<Call> call, Numbers numbers, c10::Device device)
      : call_(std::move(call)), numbers_(std::move(numbers)), device_(device) {}

  Slots unpacked() {
    const std::lock_guard lock(mutex_);
    Slots saved;
    for (const auto& variable : saved_) saved.push_back(variable.unpack(getptr()));
    return saved;
  }

  c10::SmallVector<bool, 16> needs() const {
    c10::SmallVector<bool, 16> needs;
    for (size_t i = 0; i < num_outputs(); ++i) needs.push_back(task_should_compute_output(i));
    return needs;
  }

  std::shared_ptr<Call> call_;
  Numbers numbers_;
  c10::Device device_;
  std::vector<autograd::SavedVariable> saved_;
};

}  // namespace normops::eager
