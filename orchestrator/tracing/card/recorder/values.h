// The emulated card's values. A small tensor that follows from known values is computed by the CPU's kernel,
// in the card's memory, which is the host's. For the others, the usual case is assumed and reported.
#pragma once
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>

#include "allocations.h"
#include "host.h"
#include "operators.h"

namespace values {

// Masks, positions and counts decide what code does. Floats seldom do, and would fill the host.
constexpr int64_t kMostIntegers = 1 << 22, kMostFloats = 1 << 16, kMostLoggedFloats = 1 << 12;

enum Guess { kNumber, kTest, kEvenChoice, kHalfSelected, kAllDistinct, kNoOverflow };  // as in `guesses.py`
inline void (*report)(int guess);
inline void (*set_next_read)(long long count);
inline thread_local bool is_count_announced;

// For our own use of torch, which must leave no mark on the job's.
struct Aside {
  at::DisableRecordFunctionGuard unrecorded;
  c10::impl::ForceDispatchKeyGuard plain{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                         c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

inline bool is_small(const at::Tensor& tensor) {
  return tensor.numel() <= (c10::isIntegralType(tensor.scalar_type(), true) ? kMostIntegers : kMostFloats);
}

inline Contents stored(const at::Tensor& tensor) {
  if (!tensor.numel()) return Contents::kKnown;
  if (!tensor.is_cuda()) return host::is_hollow(tensor) ? Contents::kUnknown : Contents::kKnown;
  std::lock_guard guard(allocations.lock);
  int64_t allocation = allocations.find(tensor);
  // Weights change as they train, however small they are.
  if (allocation < 0 || (tensor.requires_grad() && tensor.numel() > 1)) return Contents::kUnknown;
  return std::min(allocations.contents[allocation], Contents::kUnknown);
}

// A single number, such as a loss, always has a stand-in. So a test of it comes out as in a healthy run.
inline Contents contents(const at::Tensor& tensor) {
  Contents found = stored(tensor);
  return found == Contents::kUnknown && tensor.numel() == 1 ? Contents::kAssumed : found;
}

inline void mark(const at::Tensor& tensor, Contents value) {
  std::lock_guard guard(allocations.lock);
  int64_t allocation = allocations.find(tensor);
  if (allocation < 0) return;
  Contents& known = allocations.contents[allocation];
  bool is_whole = tensor.nbytes() >= tensor.storage().nbytes();
  known = is_whole || known == Contents::kBlank ? value : std::max(known, value);
}

inline at::Tensor on_host(const at::Tensor& tensor) {
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), tensor.dtype());
}

inline at::Tensor read(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  if (stored(tensor) < Contents::kUnknown) return on_host(tensor);
  return at::full({}, tensor.is_floating_point() ? 1 : 0, tensor.dtype()).expand(tensor.sizes());
}

inline void write(const at::Tensor& tensor, const at::Tensor& value, Contents contents) {
  if (tensor.numel()) on_host(tensor).copy_(value);
  mark(tensor, contents);
}

// Row after row takes the next of the choices, so that all are taken equally often.
inline at::Tensor dealt_evenly(const at::Tensor& indices, const at::Tensor& scores, std::optional<int64_t> dim) {
  int64_t choices = dim ? scores.size(*dim) : scores.numel();
  if (!dim || indices.dim() != scores.dim()) return at::arange(indices.numel()).remainder(choices).view(indices.sizes());
  int64_t each = indices.size(*dim), rows = indices.numel() / each;
  at::Tensor dealt = at::arange(rows).unsqueeze(1).mul(each == choices ? 1 : each).add(at::arange(each)).remainder(choices);
  return dealt.view(on_host(indices).movedim(*dim, -1).sizes()).movedim(-1, *dim);
}

// One call of an operator on the card: `begin` runs before its kernel, and `end` after.
class Call {
 public:
  Call(const Operator& op, c10::ArrayRef<const c10::IValue> inputs) : op_(op), inputs_(inputs.begin(), inputs.end()) {}

  void begin() {
    Aside aside;
    for (size_t index = 0; index < inputs_.size(); index++) {
      bool is_written = std::ranges::count(op_.written, index);
      for_tensors(inputs_[index], [&](const at::Tensor& tensor) {
        if (!(is_written && op_.overwrites)) contents_ = std::max(contents_, contents(tensor));
        if (is_written) targets_.push_back(tensor);
      });
    }
    if (op_.name == "_local_scalar_dense") return read_back(first(), first());
    if (op_.name == "copy_" && !first().is_cuda()) return read_back(inputs_[1].toTensor(), first());
    if (op_.name == "nonzero" || op_.name.starts_with("unique_") || op_.name.starts_with("_unique")) announce_count();
    // Taken now, since operators within this one may change its targets.
    if (contents_ < Contents::kUnknown && std::ranges::all_of(targets_, is_small)) arguments_ = arguments_on_host();
  }

  void end(const std::vector<c10::IValue>& outputs) {
    Aside aside;
    if (has_count_) set_next_read(-1), is_count_announced = false;
    if (op_.name == "_local_scalar_dense") return;
    if (op_.name == "copy_" && !first().is_cuda()) return copy_to_host(inputs_[1].toTensor(), first());
    if (op_.name == "_amp_foreach_non_finite_check_and_unscale_") return report(kNoOverflow);
    std::vector<at::Tensor> results;
    if (op_.written.empty()) for_tensors(all(outputs), [&](const at::Tensor& tensor) { results.push_back(tensor); });
    else results = targets_;
    if (results.empty() || !results[0].is_cuda()) return;
    if (arguments_ && std::ranges::all_of(results, is_small) && compute(results)) return;
    for (const at::Tensor& result : results) mark(result, Contents::kUnknown);
    assume(results);
  }

 private:
  const at::Tensor& first() const { return inputs_[0].toTensor(); }

  torch::jit::Stack arguments_on_host() const {
    torch::jit::Stack stack;
    for (size_t index = 0; index < inputs_.size(); index++)
      stack.push_back(argument_on_host(inputs_[index], std::ranges::count(op_.written, index)));
    return stack;
  }

  static c10::IValue argument_on_host(const c10::IValue& value, bool is_written) {
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (value.isGenerator()) return {};
    if (value.isTensor() && value.toTensor().defined()) return is_written ? read(value.toTensor()).clone() : read(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(argument_on_host(item, is_written));
    return list;
  }

  bool compute(const std::vector<at::Tensor>& results) try {
    std::vector<at::Tensor> computed;
    auto keep = [&](const at::Tensor& tensor) { computed.push_back(tensor); };
    for (size_t index : op_.written) for_tensors((*arguments_)[index], keep);
    op_.handle.callBoxed(*arguments_);
    if (op_.written.empty()) for_tensors(all(*arguments_), keep);
    for (size_t index = 0; index < results.size(); index++) write(results[index], computed.at(index), contents_);
    return true;
  } catch (const std::exception&) {
    return false;  // the CPU has no such kernel, or an assumed index is out of range
  }

  void assume(const std::vector<at::Tensor>& results) {
    const at::Tensor& last = results.back();
    if (!last.numel() || !is_small(last) || !inputs_[0].isTensor()) return;
    // A check of many values passes: none is bad, and all are good.
    if (op_.is_among({"any", "all", "isnan", "isinf", "_is_all_true", "_is_any_true"}))
      return write(last, at::full({}, op_.name.find("all") != std::string::npos), Contents::kAssumed);
    if (last.scalar_type() == at::kLong && first().is_floating_point() && first().dim() &&
        op_.is_among({"topk", "sort", "argmax", "argmin", "max", "min", "multinomial"})) {
      auto position = op_.handle.schema().argumentIndexWithName("dim");
      write(last, dealt_evenly(last, first(), position ? inputs_[*position].toOptional<int64_t>() : -1), Contents::kEven);
    }
  }

  // The host code of these kernels sizes their result by a count that it reads from the card.
  void announce_count() {
    bool selects = op_.name == "nonzero";
    int64_t count = selects ? (first().numel() + 1) / 2 : first().numel();
    if (contents_ >= Contents::kUnknown) {
      if (op_.name.starts_with("unique_dim")) count = first().size(inputs_[1].toInt());
      report(selects ? kHalfSelected : kAllDistinct);
    } else {
      torch::jit::Stack stack = arguments_on_host();
      op_.handle.callBoxed(stack);
      count = stack[0].toTensor().size(op_.name.starts_with("unique_dim") ? inputs_[1].toInt() : 0);
      if (contents_ != Contents::kKnown) report(contents_ == Contents::kEven ? kEvenChoice : kTest);
    }
    has_count_ = is_count_announced = true;
    set_next_read(count);
  }

  static void read_back(const at::Tensor& source, const at::Tensor& target) {
    Contents found = stored(source);
    if (found == Contents::kKnown || is_count_announced) return;
    if (source.is_floating_point() && source.numel() > kMostLoggedFloats) return;
    if (found == Contents::kUnknown && target.is_cuda()) on_host(source).copy_(read(source));
    report(found == Contents::kEven ? kEvenChoice : source.scalar_type() == at::kBool ? kTest : kNumber);
  }

  static void copy_to_host(const at::Tensor& source, const at::Tensor& target) {
    if (is_small(source) && source.numel()) on_host(target).copy_(read(source));
    else host::leave_hollow(target);
  }

  const Operator& op_;
  std::vector<c10::IValue> inputs_;
  std::vector<at::Tensor> targets_;
  std::optional<torch::jit::Stack> arguments_;
  Contents contents_ = Contents::kKnown;
  bool has_count_ = false;
};

}  // namespace values
