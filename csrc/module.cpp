// The Python binding. owinca_kernels/native.py is its only caller.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "kernels.h"

namespace py = pybind11;
using namespace owinca;

namespace {

// What reading a tensor takes, looked up once and never freed.
struct Torch {
  static py::handle keep(py::object value) { return value.release(); }
  static py::handle name(const char* text) { return PyUnicode_InternFromString(text); }

  const py::handle module = keep(py::module_::import("torch"));
  // In Dtype's order, and then complex64.
  const py::handle dtypes[5] = {keep(module.attr("float32")), keep(module.attr("bfloat16")),
                                keep(module.attr("float16")), keep(module.attr("int8")),
                                keep(module.attr("complex64"))};
  const py::handle byte_masks = keep(module.attr("bool"));
  const py::handle dtype = name("dtype"), shape = name("shape"), stride = name("stride"), data_ptr = name("data_ptr"),
                   is_cpu = name("is_cpu"), is_conj = name("is_conj"), is_neg = name("is_neg");
};
const Torch* torch;

py::object invoke(py::handle tensor, py::handle method) {
  PyObject* result = PyObject_CallMethodNoArgs(tensor.ptr(), method.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// False if kernels cannot address the tensor as it is.
bool describe(py::handle tensor, Array& array) {
  array = {nullptr, Dtype::float32, {1, 1, 1, 1}, {}};
  if (tensor.is_none()) return true;
  const py::object dtype = tensor.attr(torch->dtype), shape = tensor.attr(torch->shape);
  const py::object strides = invoke(tensor, torch->stride);
  const Index axes = PyTuple_GET_SIZE(strides.ptr());
  int kind = dtype.is(torch->byte_masks) ? int(Dtype::int8) : 0;
  if (!kind)
    while (kind < 5 && !dtype.is(torch->dtypes[kind])) ++kind;
  if (kind == 5 || axes < 1 || axes > 4) throw py::value_error("kernels cannot take this dtype or number of axes");
  const Index parts = kind == 4 ? 2 : 1;
  array.dtype = static_cast<Dtype>(kind % 4);
  array.data = reinterpret_cast<char*>(invoke(tensor, torch->data_ptr).cast<uintptr_t>());
  bool empty = false;
  for (Index axis = 0; axis < axes; ++axis) {
    array.size[axis] = py::handle(PyTuple_GET_ITEM(shape.ptr(), axis)).cast<Index>();
    array.stride[axis] = py::handle(PyTuple_GET_ITEM(strides.ptr(), axis)).cast<Index>() * parts;
    empty |= array.size[axis] == 0;
  }
  if (!py::bool_(tensor.attr(torch->is_cpu)) || !(array.data || empty))
    throw py::value_error("kernels take tensors with memory on the CPU");
  const bool unit = empty || array.size[axes - 1] == 1 || array.stride[axes - 1] == parts;
  array.size[axes - 1] *= parts;
  array.stride[axes - 1] = 1;
  return unit && !py::bool_(invoke(tensor, torch->is_neg)) && !(parts == 2 && py::bool_(invoke(tensor, torch->is_conj)));
}

// A kernel's argument, from Python's.
template <class T>
struct Argument {
  T value;
  explicit Argument(py::handle object);
};

template <>
struct Argument<In> {
  Array value;
  py::object copy;
  explicit Argument(py::handle tensor) {
    if (describe(tensor, value)) return;
    copy = tensor.attr("clone")(py::arg("memory_format") = torch->module.attr("contiguous_format"));
    if (!describe(copy, value)) throw py::value_error("a kernel's input has a pending conjugation or negation");
  }
};

template <>
struct Argument<Out> {
  Array value;
  explicit Argument(py::handle tensor) {
    if (!describe(tensor, value)) throw py::value_error("a kernel's output must have unit stride along its last axis");
  }
};

template <class T>
T convert(py::handle value) {
  return value.cast<T>();
}

template <>
Axis convert(py::handle value) {
  const auto a = value.cast<std::array<Index, 6>>();
  return {a[0], a[1], a[2], a[3], a[4], a[5]};
}

template <>
Windows convert(py::handle value) {
  const auto [down, across, heads, stride, scale, mean] =
      value.cast<std::tuple<py::object, py::object, Index, Index, float, bool>>();
  return {convert<Axis>(down), convert<Axis>(across), heads, stride, scale, mean};
}

template <>
Reading convert(py::handle value) {
  const auto [complex, conjugate, mirror_width] = value.cast<std::tuple<bool, bool, Index>>();
  return {complex, conjugate, mirror_width};
}

template <>
ConvOutput convert(py::handle value) {
  return static_cast<ConvOutput>(value.cast<int>());
}

template <class T>
Argument<T>::Argument(py::handle object) : value(convert<T>(object)) {}

template <class>
using Object = py::handle;

template <class... Arguments>
auto method(Kernel<Arguments...> Kernels::*kernel) {
  return [kernel](const Kernels& build, int threads, Object<Arguments>... objects) {
    const auto run = [&](const Argument<Arguments>&... arguments) {
      py::gil_scoped_release released;
      (build.*kernel)(threads, arguments.value...);
    };
    run(Argument<Arguments>(objects)...);
  };
}

// The builds that this CPU runs, fastest first.
py::dict builds() {
  py::dict found;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found["avx512"] = avx512;
  if (has_avx2) found["avx2"] = avx2;
#endif
  found["portable"] = portable;
  return found;
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  torch = new Torch;
  py::class_<Kernels> kernels(module, "Kernels", py::module_local());
  kernels.def_readonly("lanes", &Kernels::lanes);
#define OWINCA_BIND(name, ...) kernels.def(#name, method<__VA_ARGS__>(&Kernels::name));
  OWINCA_KERNELS(OWINCA_BIND)
  module.def("builds", builds);
  module.attr("TILE") = TILE;
}
