// The part of every pybind11 binding that no extension changes, compiled once.
//
// Dispatch, conversions, error messages and the translation of exceptions are pybind11's and
// torch's own. Only the template that joins them to one signature is replaced (stand_in.h).

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "bridge.h"

namespace py = pybind11;

#pragma GCC visibility push(hidden)
namespace kettle_binding {

template <class T>
struct Real : py::detail::make_caster<T> {};

// pybind11 puts a tuple together anew on each request, and `Caster::value` gives a reference.
template <class... Items>
struct Real<std::tuple<Items...>> : py::detail::make_caster<std::tuple<Items...>> {
  std::tuple<Items...> whole;
};

template <class T>
static T& value_in(Real<T>& caster) {
  return py::detail::cast_op<T&>(caster);
}

template <class... Items>
static std::tuple<Items...>& value_in(Real<std::tuple<Items...>>& caster) {
  return caster.whole = py::detail::cast_op<std::tuple<Items...>>(caster);
}

template <class T>
static Real<T>& real(Caster<T>* caster) {
  static_assert(sizeof(Real<T>) <= sizeof caster->storage && alignof(Real<T>) <= 16);
  return *std::launder(reinterpret_cast<Real<T>*>(caster->storage));
}

template <class T>
Caster<T>::Caster() {
  new (storage) Real<T>();
}

template <class T>
Caster<T>::~Caster() {
  std::destroy_at(&real(this));
}

template <class T>
bool Caster<T>::load(Object source, bool convert) {
  return real(this).load(source, convert);
}

template <class T>
T& Caster<T>::value() {
  return value_in(real(this));
}

template <class T>
Object Caster<T>::cast(T&& value) {
  return Real<T>::cast(std::move(value), py::return_value_policy::move, nullptr).ptr();
}

template <class T>
Spelling Caster<T>::spelling() {
  static constexpr auto name = Real<T>::name;
  static constexpr auto types = decltype(name)::types();
  return {name.text, types.data()};
}

#define KETTLE_INSTANTIATE(T) template struct Caster<T>;
KETTLE_VALUE_TYPES(KETTLE_INSTANTIATE)

struct Call {
  py::detail::function_call& call;
};

Object argument(Call& call, int index, bool& convert) {
  convert = call.call.args_convert[index];
  return call.call.args[index].ptr();
}

void run(Call& call, void (*body)(void*), void* state) {
  static const auto guarded =
      torch::wrap_pybind_function([](void (*body)(void*), void* state) { body(state); });
  call.call.func.data[2] ? guarded(body, state) : body(state);
}

Object next_overload() { return PYBIND11_TRY_NEXT_OVERLOAD; }

Object none() { return py::none().release().ptr(); }

Object make_tuple(const Object* items, int count) {
  py::tuple tuple(count);
  for (int i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, items[i]);
  return std::count(items, items + count, nullptr) ? nullptr : tuple.release().ptr();
}

// What cpp_function::initialize does for a signature known to the compiler.
struct Bound : py::cpp_function {
  Bound(py::handle module, const Function& function, py::handle sibling) {
    auto record = make_function_record();
    record->data[0] = reinterpret_cast<void*>(function.target);
    record->data[1] = reinterpret_cast<void*>(function.invoke);
    record->data[2] = function.handles_torch_errors ? record.get() : nullptr;
    record->impl = [](py::detail::function_call& inner) -> py::handle {
      Call call{inner};
      auto invoke = reinterpret_cast<decltype(Function::invoke)>(inner.func.data[1]);
      return invoke(call, reinterpret_cast<void (*)()>(inner.func.data[0]));
    };
    record->nargs_pos = function.argument_count;
    auto add = [&](const auto& attribute) {
      py::detail::process_attribute<std::decay_t<decltype(attribute)>>::init(attribute,
                                                                             record.get());
    };
    add(py::name(function.name));
    add(py::scope(module));
    add(py::sibling(sibling));
    if (function.doc) add(function.doc);
    for (int i = 0; function.parameters && i < function.argument_count; ++i) {
      const auto [name, fallback] = function.parameters[i];
      fallback ? add(py::arg(name) = py::reinterpret_steal<py::object>(fallback))
               : add(py::arg(name));
    }

    std::vector<const std::type_info*> types;
    auto join = [&](const Spelling* items, int count, const char* open, const char* close) {
      std::string text;
      for (int i = 0; i < count; ++i) {
        text.append(i ? ", " : "").append(open).append(items[i].text).append(close);
        for (auto type = items[i].types; *type; ++type) types.push_back(*type);
      }
      return text;
    };
    std::string signature = "(" + join(function.arguments, function.argument_count, "{", "}");
    const std::string results = join(function.results, function.result_count, "", "");
    signature += ") -> ";
    signature += function.returns_tuple ? "tuple[" + results + "]"
                 : results.empty()      ? "None"
                                        : results;
    types.push_back(nullptr);
    initialize_generic(std::move(record), signature.c_str(), types.data(),
                       function.argument_count);
  }
};

void define(Object module, const Function& function) {
  auto scope = py::reinterpret_borrow<py::module_>(module);
  py::object sibling = py::getattr(scope, function.name, py::none());
  scope.add_object(function.name, Bound(scope, function, sibling), /*overwrite=*/true);
}

void set_doc(Object module, const char* doc) { py::handle(module).doc() = doc; }

static void (*fill_module)(Object);

PYBIND11_MODULE(kettle_prebuilt, module) { fill_module(module.ptr()); }

// Python takes a module's name from its spec, so one definition serves under any name.
Object create_module(void (*fill)(Object)) {
  fill_module = fill;
  return PyInit_kettle_prebuilt();
}

}  // namespace kettle_binding
#pragma GCC visibility pop
