// What the recorder needs to know of an operator, read once from its schema.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <set>
#include <string>

struct Operator {
  c10::OperatorHandle handle;
  std::string name;  // without its namespace and overload
  bool is_composite, is_autocast, is_view, overwrites, reads_values;
  std::vector<size_t> written;

  explicit Operator(c10::OperatorHandle op) : handle(op), name(op.operator_name().name.substr(strlen("aten::"))) {
    using c10::DispatchKey;
    const c10::FunctionSchema& schema = op.schema();
    is_composite = op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
                   !op.hasKernelForDispatchKey(DispatchKey::CUDA);
    is_autocast = op.hasKernelForDispatchKey(DispatchKey::AutocastCUDA);
    for (size_t index = 0; index < schema.arguments().size(); index++)
      if (auto* alias = schema.arguments()[index].alias_info(); alias && alias->isWrite()) written.push_back(index);
    bool returns_alias = !schema.returns().empty() && schema.returns()[0].alias_info() && written.empty();
    is_view = returns_alias || op.hasTag(at::Tag::inplace_view) || is_among({"_unsafe_view", "unsafe_split", "record_stream", "is_pinned"});
    overwrites = is_among({"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}) ||
                 (!written.empty() && schema.arguments()[written[0]].is_out());
    // The others only allocate, and leave any filling to operators within them.
    reads_values = !is_view && !name.starts_with("empty") && !name.starts_with("new_") && !name.ends_with("_like");
  }

  bool is_among(const std::set<std::string>& names) const { return names.contains(name); }

  // Null for what is not ATen's: the call of an autograd function, a collective, an extension's operator.
  static const Operator* of(const at::RecordFunction& call) {
    static thread_local std::unordered_map<const char*, Operator> known;  // by the address of its schema's name
    if (strncmp(call.name(), "aten::", strlen("aten::"))) return nullptr;
    if (auto found = known.find(call.name()); found != known.end()) return &found->second;
    auto name = call.operator_name();
    auto handle = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    return handle ? &known.try_emplace(call.name(), *handle).first->second : nullptr;
  }
};

template <class Function>
void for_tensors(const c10::IValue& value, Function&& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) function(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_tensors(item, function);
  }
}

template <class Function>
void for_tensors(c10::ArrayRef<const c10::IValue> values, Function&& function) {
  for (const c10::IValue& value : values) for_tensors(value, function);
}

inline c10::ArrayRef<const c10::IValue> all(const std::vector<c10::IValue>& values) {
  return c10::ArrayRef<const c10::IValue>(values.data(), values.size());
}
