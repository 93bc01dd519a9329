// Stands in for the little of pybind11 that nearly every extension uses: PYBIND11_MODULE, `def`
// of a plain function, `arg` and `doc`. The work is done by binding.cpp, which is built already.
// It takes nothing that pybind11 refuses; what it does not take goes to the real headers.
#pragma once

#include <tuple>
#include <type_traits>
#include <utility>

#include "bridge.h"

#pragma GCC visibility push(hidden)
namespace kettle_binding {

template <class Result>
struct Returned {
  static constexpr bool is_tuple = false;
  static constexpr int count = 1;
  static Object cast(Result&& value) { return Caster<Result>::cast(std::move(value)); }
  static void spell(Spelling* out) { *out = Caster<Result>::spelling(); }
};

template <>
struct Returned<void> {
  static constexpr bool is_tuple = false;
  static constexpr int count = 0;
  static void spell(Spelling*) {}
};

template <class... Items>
struct Returned<std::tuple<Items...>> {
  static constexpr bool is_tuple = true;
  static constexpr int count = sizeof...(Items);
  static Object cast(std::tuple<Items...>&& value) {
    return std::apply(
        [](Items&... items) {
          const Object objects[] = {Caster<Items>::cast(std::move(items))..., nullptr};
          return make_tuple(objects, count);
        },
        value);
  }
  static void spell(Spelling* out) { ((*out++ = Caster<Items>::spelling()), ...); }
};

template <class A, class B>
struct Returned<std::pair<A, B>> : Returned<std::tuple<A, B>> {};

template <std::size_t Index, class Argument>
struct Slot : Caster<std::decay_t<Argument>> {
  bool take(Call& call) {
    bool convert;
    Object source = argument(call, Index, convert);
    return this->load(source, convert);
  }
  Argument&& pass() { return static_cast<Argument&&>(this->value()); }
};

template <class Result, class Indices, class... Arguments>
struct Invocation;

template <class Result, std::size_t... Index, class... Arguments>
struct Invocation<Result, std::index_sequence<Index...>, Arguments...> : Slot<Index, Arguments>... {
  Result (*target)(Arguments...);
  std::conditional_t<std::is_void_v<Result>, bool, Result> result{};

  Result call() { return target(Slot<Index, Arguments>::pass()...); }

  static Object invoke(Call& call, void (*target)()) {
    Invocation state;
    if (!(state.Slot<Index, Arguments>::take(call) && ...)) return next_overload();
    state.target = reinterpret_cast<Result (*)(Arguments...)>(target);
    if constexpr (std::is_void_v<Result>) {
      run(call, [](void* self) { static_cast<Invocation*>(self)->call(); }, &state);
      return none();
    } else {
      auto body = [](void* self) {
        static_cast<Invocation*>(self)->result = static_cast<Invocation*>(self)->call();
      };
      run(call, body, &state);
      return Returned<Result>::cast(std::move(state.result));
    }
  }
};

template <class Pointer>
struct Wrapped {
  Pointer target;
};

struct Keyword {
  explicit Keyword(const char* name) : parameter{name, nullptr} {}
  template <class T>
  Keyword operator=(T value) const {
    Keyword keyword = *this;
    if constexpr (std::is_same_v<T, std::nullopt_t>) {
      keyword.parameter.fallback = none();
    } else {
      using Value = std::conditional_t<std::is_same_v<T, const char*>, std::string, T>;
      keyword.parameter.fallback = Caster<Value>::cast(Value(std::move(value)));
    }
    return keyword;
  }
  Parameter parameter;
};

class Module {
 public:
  explicit Module(Object object) : object_(object) {}

  template <class Pointer, class... Extra>
  Module& def(const char* name, Wrapped<Pointer> function, const Extra&... extra) {
    return add(name, +function.target, true, extra...);
  }

  // The `+` takes functions, and lambdas that capture nothing.
  template <class Callable, class... Extra>
  Module& def(const char* name, Callable function, const Extra&... extra) {
    return add(name, +function, false, extra...);
  }

  struct Doc {
    void operator=(const char* text) const { set_doc(object, text); }
    Object object;
  };
  Doc doc() const { return {object_}; }

 private:
  template <class Result, class... Arguments, class... Extra>
  Module& add(const char* name, Result (*target)(Arguments...), bool handles_torch_errors,
              const Extra&... extra) {
    constexpr int count = sizeof...(Arguments);
    constexpr int named = (0 + ... + std::is_same_v<Extra, Keyword>);
    static_assert(named == 0 || named == count, "name all of the arguments, or none");
    const Spelling arguments[count + 1] = {Caster<std::decay_t<Arguments>>::spelling()...};
    Spelling results[Returned<Result>::count + 1];
    Returned<Result>::spell(results);
    Parameter parameters[count + 1];
    [[maybe_unused]] Parameter* next = parameters;
    const char* doc = nullptr;
    (note(extra, doc, next), ...);
    using Thunk = Invocation<Result, std::index_sequence_for<Arguments...>, Arguments...>;
    define(object_, {name, doc, reinterpret_cast<void (*)()>(target), &Thunk::invoke,
                     handles_torch_errors, arguments, count, results, Returned<Result>::count,
                     Returned<Result>::is_tuple, named ? parameters : nullptr});
    return *this;
  }

  static void note(const char* text, const char*& doc, Parameter*&) { doc = text; }
  static void note(const Keyword& keyword, const char*&, Parameter*& next) {
    *next++ = keyword.parameter;
  }

  Object object_;
};

template <class Callable>
Wrapped<Callable> wrap_pybind_function(Callable function) {
  return {function};
}

}  // namespace kettle_binding
#pragma GCC visibility pop

namespace pybind11 {
using arg = kettle_binding::Keyword;
using module_ = kettle_binding::Module;
using module = module_;
}  // namespace pybind11
namespace py = pybind11;
namespace torch {
using kettle_binding::wrap_pybind_function;
}

#define KETTLE_JOIN(a, b) a##b
#define PYBIND11_MODULE(name, variable)                                                         \
  static void kettle_fill_module(::pybind11::module_&);                                         \
  extern "C" [[gnu::visibility("default")]] kettle_binding::Object KETTLE_JOIN(PyInit_, name)() { \
    return kettle_binding::create_module([](kettle_binding::Object object) {                    \
      ::pybind11::module_ module(object);                                                       \
      kettle_fill_module(module);                                                               \
    });                                                                                         \
  }                                                                                             \
  void kettle_fill_module(::pybind11::module_& variable)
