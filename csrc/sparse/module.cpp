// The Python module lplb_ext._cudss. It includes no header of torch, and so fits every torch.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "sparse/system.h"

namespace py = pybind11;
using namespace lplb::sparse;

PYBIND11_MODULE(_cudss, module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.attr("VALUE_TYPES") = std::map<std::string, int>{{"float32", CUDA_R_32F},
                                                          {"float64", CUDA_R_64F},
                                                          {"complex64", CUDA_C_32F},
                                                          {"complex128", CUDA_C_64F}};
  module.attr("MATRIX_TYPES") = std::map<std::string, int>{{"general", CUDSS_MTYPE_GENERAL},
                                                           {"symmetric", CUDSS_MTYPE_SYMMETRIC},
                                                           {"spd", CUDSS_MTYPE_SPD},
                                                           {"hpd", CUDSS_MTYPE_HPD}};

  py::class_<Library>(module, "Library")
      .def(py::init<std::string>())
      .def_property_readonly("version", &Library::version)
      .def_property_readonly("path", &Library::path);
  py::class_<Matrix>(module, "Matrix")
      .def(py::init<int, int, Address, Address, Address, int, int>());
  py::class_<Allocator>(module, "Allocator")
      .def(py::init<decltype(Allocator::allocate), decltype(Allocator::free)>());
  py::class_<Description>(module, "Description")
      .def(py::init<const Library&, const Matrix&, bool, bool, bool>(), py::keep_alive<1, 2>());
  py::class_<System>(module, "System")
      .def(py::init<const Description&, Address, Allocator, std::optional<std::string>, Address,
                    Address>(),
           py::keep_alive<1, 2>())
      .def("analyse", &System::analyse, without_gil)
      .def("limit_memory", &System::limit_memory)
      .def("factorize", &System::factorize, without_gil)
      .def("reserve_entries", &System::reserve_entries)
      .def("failure", &System::failure, without_gil)
      .def("replaced_pivots", &System::replaced_pivots, without_gil)
      .def("solve", &System::solve, without_gil);
}
