// The eager fast path as a Python module. This is the one file that includes torch's Python headers, which are slow.
#include <ATen/Context.h>

#include "node.h"
#include "table.h"

namespace normops::eager {
namespace {

// Never destroyed, since its Python objects would outlive the interpreter.
Table& calls = *new Table;

// The arguments that every entry point starts with: (tensors, settings, number_positions, backend).
// `number_positions` says which of the settings are run-time numbers, in the order in which plans count them.
struct Request {
  Key key;
  Slots slots;
  Numbers numbers;
  bool differentiates = false;

  // False if the call is not one that can be replayed.
  bool parse(PyObject* tensors, PyObject* settings, PyObject* number_positions, PyObject* backend) {
    TORCH_CHECK_TYPE(PyTuple_Check(tensors) && PyTuple_Check(settings) && PyTuple_Check(number_positions),
                     "tensors, settings and number_positions must be tuples");
    if (!key.add_thread_state()) return false;
    key.add_function_modes();
    key.add(at::globalContext().userEnabledCuDNN());  // it decides the strides of torch's results, which ours match
    int64_t needs = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); ++i) {
      PyObject* item = PyTuple_GET_ITEM(tensors, i);
      if (item != Py_None && !THPVariable_CheckExact(item)) return false;
      const at::Tensor& tensor = slots.emplace_back(item == Py_None ? at::Tensor() : THPVariable_Unpack(item));
      if (!key.add_tensor(tensor)) return false;
      needs = 2 * needs + (tensor.defined() && tensor.requires_grad());
    }
    differentiates = needs && at::GradMode::is_enabled();
    key.add(differentiates ? needs : 0);
    return parse_settings(settings, number_positions) && key.add_setting(backend);
  }

  bool parse_settings(PyObject* settings, PyObject* number_positions) {
    const Py_ssize_t count = PyTuple_GET_SIZE(settings);
    TORCH_CHECK_VALUE(count <= 64, "a call has at most 64 settings");
    key.add(count);
    uint64_t taken = 0;  // a bit for each setting that is a run-time number
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(number_positions); ++i) {
      const Py_ssize_t position = PyLong_AsSsize_t(PyTuple_GET_ITEM(number_positions, i));
      if (position == -1 && PyErr_Occurred()) throw python_error();
      auto& number = numbers.emplace_back();
      if (size_t(position) >= size_t(count) || !PyFloat_Check(PyTuple_GET_ITEM(settings, position))) continue;
      number = PyFloat_AS_DOUBLE(PyTuple_GET_ITEM(settings, position));
      key.add_number(*number);
      taken |= uint64_t(1) << position;
    }
    key.add(taken);
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!(taken >> i & 1) && !key.add_setting(PyTuple_GET_ITEM(settings, i))) return false;
    }
    return true;
  }

  PyObject* run(const std::shared_ptr<Call>& call) {
    differentiates &= !call->node_name.empty();
    {
      const py::gil_scoped_release no_gil;
      const size_t inputs = slots.size();
      const c10::Device device = slots[0].device();
      call->forward->run(slots, numbers, device);
      if (differentiates) ReplayNode::attach(call, slots, inputs, numbers, device);
    }
    const std::vector<int>& outputs = call->forward->outputs;
    auto result = [&](size_t i) {  // an output that is not wanted comes back empty
      return THPVariable_Wrap(outputs[i] < 0 ? slots[0].new_empty({0}) : std::move(slots[outputs[i]]));
    };
    if (call->differentiable.size() == 1) return result(0);
    py::tuple results(call->differentiable.size());
    for (size_t i = 0; i < results.size(); ++i) results[i] = py::reinterpret_steal<py::object>(result(i));
    return results.release().ptr();
  }
};

// Not through pybind11, whose dispatch would cost as much as all the rest.
PyObject* replay(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 4, "replay takes tensors, settings, number_positions and backend");
  Request request;
  if (request.parse(args[0], args[1], args[2], args[3])) {
    if (const auto call = calls.find(request.key)) return request.run(call);
  }
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

bool can_replay(py::handle tensors, py::handle settings, py::handle number_positions, py::handle backend) {
  return Request().parse(tensors.ptr(), settings.ptr(), number_positions.ptr(), backend.ptr());
}

// The Python object that this call was remembered with, or None.
py::object remembered_with(py::handle tensors, py::handle settings, py::handle number_positions, py::handle backend) {
  Request request;
  if (!request.parse(tensors.ptr(), settings.ptr(), number_positions.ptr(), backend.ptr())) return py::none();
  const auto call = calls.find(request.key);
  return call ? py::reinterpret_borrow<py::object>(call->python.ptr(getPyInterpreter())) : py::none();
}

void remember(py::handle tensors, py::handle settings, py::handle number_positions, py::handle backend,
              std::shared_ptr<Plan> forward, std::string node_name, std::vector<bool> differentiable,
              std::vector<int> saved, py::object python) {
  Request request;
  TORCH_CHECK(request.parse(tensors.ptr(), settings.ptr(), number_positions.ptr(), backend.ptr()),
              "this call cannot be replayed");
  calls.insert(request.key, std::make_shared<Call>(std::move(forward), std::move(node_name), std::move(differentiable),
                                                   std::move(saved), std::move(python)));
}

PyMethodDef methods[] = {
    {"replay", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(replay)), METH_FASTCALL, nullptr}, {}};

}  // namespace

PYBIND11_MODULE(normops_host, module) {
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan", py::module_local())
      .def(py::init([](std::string name, size_t inputs, std::vector<int> outputs, py::object owner) {
        return std::make_shared<Plan>(std::move(name), inputs, std::move(outputs),
                                      c10::SafePyObject(owner.release().ptr(), getPyInterpreter()));
      }))
      .def("allocate", &Plan::allocate)
      .def("mark_read_only", &Plan::mark_read_only)
      .def("draw", &Plan::draw)
      .def("copy", &Plan::copy)
      .def("launch", &Plan::launch);
  module.def("can_replay", can_replay);
  module.def("remember", remember);
  module.def("remembered_with", remembered_with);
  module.def("forget", [] { calls.clear(); });
  module.attr("capacity") = Table::kCapacity;
  module.def("remembered", [] { return calls.size(); });
  if (PyModule_AddFunctions(module.ptr(), methods) < 0) throw py::error_already_set();
}

}  // namespace normops::eager
