// Everything about a call that its plan depends on, as a run of words. A call that has no key is left to Python.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

namespace normops::eager {

class Key {
 public:
  bool operator==(const Key& other) const { return words_ == other.words_; }

  struct Hash {
    size_t operator()(const Key& key) const {
      uint64_t hash = 0;
      for (const int64_t word : key.words_) hash = (hash << 13 | hash >> 51) + 5 * hash + word;
      return hash;
    }
  };

  void add(int64_t word) { words_.push_back(word); }

  // False under a dispatch mode, a tracer or a transform. Autocast and inference mode are part of the key.
  bool add_thread_state() {
    const auto local = c10::impl::tls_local_dispatch_key_set();
    constexpr c10::DispatchKeySet usual({c10::DispatchKey::BackendSelect, c10::DispatchKey::ADInplaceOrView});
    add(local.excluded_.raw_repr());
    return usual.isSupersetOf(local.included_);
  }

  // Adds the class of each active TorchFunctionMode. Python caches plans only under modes that redefine no norm.
  void add_function_modes() {
    using Modes = at::impl::PythonTorchFunctionTLS;
    const int64_t mode_count = at::impl::torch_function_mode_enabled() ? Modes::stack_len() : 0;
    add(mode_count);
    for (int64_t i = 0; i < mode_count; ++i) {
      add(reinterpret_cast<int64_t>(Py_TYPE(Modes::get_stack_at(i)->ptr(getPyInterpreter()))));
    }
  }

  // False unless the tensor is plain memory on the CPU or a GPU, with no forward-mode tangent.
  bool add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) return add(-1), true;
    using K = c10::DispatchKey;
    constexpr c10::DispatchKeySet plain(
        {K::CPU, K::CUDA, K::ADInplaceOrView, K::AutogradCPU, K::AutogradCUDA, K::AutocastCPU, K::AutocastCUDA});
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (impl->key_set().raw_repr() & ~plain.raw_repr() || !impl->has_storage()) return false;
    if (impl->autograd_meta() && tensor._fw_grad(0).defined()) return false;
    if (!fits_in_storage(*impl)) return false;
    const auto address = reinterpret_cast<uintptr_t>(impl->data());
    const int64_t alignment = (address | 16) & -(address | 16), device = impl->device().index() + 1;
    add(impl->dim() | int64_t(tensor.scalar_type()) << 16 | alignment << 24 | device << 32);
    words_.append(impl->sizes().begin(), impl->sizes().end());
    words_.append(impl->strides().begin(), impl->strides().end());
    return true;
  }

  // False unless the value is None, a number, a dtype, a string, or a tuple or list of these.
  bool add_setting(PyObject* value) {
    if (value == Py_None || PyBool_Check(value) || THPDtype_Check(value)) {
      add(reinterpret_cast<int64_t>(value));  // these live as long as the process, at addresses above the tags
    } else if (PyFloat_Check(value)) {
      const double number = PyFloat_AS_DOUBLE(value);
      int64_t bits;
      std::memcpy(&bits, &number, sizeof bits);
      add(kFloat), add(bits);
    } else if (PyLong_Check(value)) {
      int overflow = 0;
      add(kInteger), add(PyLong_AsLongLongAndOverflow(value, &overflow));
      return !overflow;
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      add(kSequence), add(PySequence_Fast_GET_SIZE(value));
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); ++i) {
        if (!add_setting(PySequence_Fast_GET_ITEM(value, i))) return false;
      }
    } else if (PyUnicode_Check(value) && PyUnicode_IS_ASCII(value) && PyUnicode_GET_LENGTH(value) < 16) {
      int64_t text[2] = {};
      std::memcpy(text, PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value));
      add(kString + PyUnicode_GET_LENGTH(value)), add(text[0]), add(text[1]);
    } else if (PyIndex_Check(value) && !THPVariable_Check(value)) {  // a NumPy integer
      const Py_ssize_t number = PyNumber_AsSsize_t(value, PyExc_OverflowError);
      if (number == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
      add(kInteger), add(number);
    } else {
      return false;
    }
    return true;
  }

  // A run-time number. A check or a plan may ask how it compares with 0 and with 1, so only that is in the key.
  void add_number(double value) {
    add(kNumber), add((value < 0) | (value > 0) << 1 | (value < 1) << 2 | (value > 1) << 3);
  }

 private:
  // False if the storage was freed or shrunk after the tensor was created, as sharding and offloading do.
  static bool fits_in_storage(const c10::TensorImpl& impl) {
    if (!impl.numel()) return true;
    const auto sizes = impl.sizes(), strides = impl.strides();
    int64_t last_index = impl.storage_offset();
    for (size_t dim = 0; dim < sizes.size(); ++dim) last_index += (sizes[dim] - 1) * strides[dim];
    const c10::Storage& storage = impl.unsafe_storage();
    return storage.data() && (last_index + 1) * impl.itemsize() <= storage.nbytes();
  }

  enum Tag { kFloat, kInteger, kNumber, kSequence, kString };
  c10::SmallVector<int64_t, 80> words_;
};

}  // namespace normops::eager
