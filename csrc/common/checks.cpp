#include "common/checks.h"

#include <algorithm>
#include <cctype>

namespace lplb {

std::string describe(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + (sizes.size() == 1 ? ",)" : ")");
}

std::string describe(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Half:
      return "float16";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::Byte:
      return "uint8";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    case ScalarType::ComplexFloat:
      return "complex64";
    case ScalarType::ComplexDouble:
      return "complex128";
    default:
      std::string name = torch::headeronly::toString(dtype);
      for (char& letter : name) letter = std::tolower(letter);
      return name;
  }
}

std::string describe_device(const Tensor& tensor) {
  return tensor.is_cuda() ? "cuda:" + std::to_string(tensor.get_device_index()) : "cpu";
}

void Checks::min_dims(Argument argument, int64_t dims, const char* form) const {
  if (argument.tensor.dim() < dims)
    fail(argument.name, " has shape ", describe(argument.tensor.sizes()), ", but needs ", form);
}

void Checks::last_size(Argument argument, int64_t size, const char* reason) const {
  const Sizes sizes = argument.tensor.sizes();
  if (sizes.empty() || sizes.back() != size)
    fail(argument.name, " has shape ", describe(sizes), ", but needs (..., ", size, "): ", reason);
}

void Checks::shape(Argument argument, Sizes sizes) const {
  if (!argument.tensor.sizes().equals(sizes))
    fail(argument.name, " has shape ", describe(argument.tensor.sizes()), ", but needs ",
         describe(sizes));
}

void Checks::dtype(Argument argument, std::initializer_list<ScalarType> allowed) const {
  const ScalarType got = argument.tensor.scalar_type();
  if (std::find(allowed.begin(), allowed.end(), got) != allowed.end()) return;
  std::string needed;
  for (const ScalarType dtype : allowed) needed += (needed.empty() ? "" : " or ") + describe(dtype);
  fail(argument.name, " has dtype ", describe(got), ", but needs ", needed, " on ",
       describe_device(argument.tensor));
}

void Checks::same_dtype(Argument argument, Argument model) const {
  if (argument.tensor.scalar_type() != model.tensor.scalar_type())
    fail(argument.name, " has dtype ", describe(argument.tensor.scalar_type()), ", but needs ",
         describe(model.tensor.scalar_type()), ", like ", model.name);
}

void Checks::same_device(Argument argument, Argument model) const {
  const Tensor &got = argument.tensor, &needed = model.tensor;
  if (got.is_cuda() != needed.is_cuda() || got.get_device_index() != needed.get_device_index())
    fail(argument.name, " is on ", describe_device(got), ", but needs to be on ",
         describe_device(needed), ", like ", model.name);
}

void Checks::in_range(const char* name, int64_t value, int64_t least, int64_t most) const {
  if (value < least || value > most)
    fail(name, " is ", value, ", but needs to be from ", least, " to ", most);
}

}  // namespace lplb
