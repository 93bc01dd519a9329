// What an extension may ask of the prebuilt binding (binding.cpp). It names nothing of pybind11.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <typeinfo>
#include <vector>

struct _object;

#define KETTLE_VALUE_TYPES(X)                                                                  \
  X(at::Tensor) X(bool) X(int) X(unsigned) X(long) X(unsigned long) X(long long)               \
  X(unsigned long long) X(float) X(double) X(std::string) X(std::vector<at::Tensor>)           \
  X(std::vector<int>) X(std::vector<long>) X(std::vector<float>) X(std::vector<double>)        \
  X(std::optional<at::Tensor>) X(std::optional<int>) X(std::optional<long>)                    \
  X(std::optional<float>) X(std::optional<double>) X(at::IntArrayRef) X(at::Scalar)            \
  X(at::ScalarType) X(Ints<int>::Two) X(Ints<int>::Three) X(Ints<long>::Two) X(Ints<long>::Three)

#pragma GCC visibility push(hidden)
namespace kettle_binding {

using Object = _object*;

// Strides and paddings, under names without the commas that a macro would split at.
template <class Int>
struct Ints {
  using Two = std::tuple<Int, Int>;
  using Three = std::tuple<Int, Int, Int>;
};

template <class T>
inline constexpr bool is_prebuilt = false;
#define KETTLE_PREBUILT(T) \
  template <>              \
  inline constexpr bool is_prebuilt<T> = true;
KETTLE_VALUE_TYPES(KETTLE_PREBUILT)
#undef KETTLE_PREBUILT

// How a type appears in a signature, in pybind11's notation.
struct Spelling {
  const char* text;
  const std::type_info* const* types;  // ends with null
};

// pybind11's own caster for T, hidden in `storage`.
template <class T>
struct Caster {
  static_assert(is_prebuilt<T>, "the prebuilt binding has no conversion for this type");
  Caster();
  Caster(const Caster&) = delete;
  ~Caster();
  bool load(Object source, bool convert);
  T& value();
  static Object cast(T&& value);
  static Spelling spelling();
  alignas(16) unsigned char storage[96];
};

struct Parameter {
  const char* name;
  Object fallback;  // a new reference to the default value, or null
};

struct Call;  // one call from Python

struct Function {
  const char* name;
  const char* doc;
  void (*target)();
  Object (*invoke)(Call&, void (*target)());
  bool handles_torch_errors;
  const Spelling* arguments;
  int argument_count;
  const Spelling* results;
  int result_count;
  bool returns_tuple;
  const Parameter* parameters;  // null, or one for each argument
};

Object argument(Call& call, int index, bool& convert);
void run(Call& call, void (*body)(void*), void* state);
Object next_overload();
Object none();
Object make_tuple(const Object* items, int count);
void define(Object module, const Function& function);
void set_doc(Object module, const char* doc);
Object create_module(void (*fill)(Object module));

}  // namespace kettle_binding
#pragma GCC visibility pop
