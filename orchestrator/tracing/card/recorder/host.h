// Host memory in a plan. Large weights are hollow: they have their addresses, and nothing is ever written there.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/add_cpu_dispatch.h>
#include <ATen/ops/cat_cpu_dispatch.h>
#include <ATen/ops/cat_meta_dispatch.h>
#include <ATen/ops/clamp_cpu_dispatch.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/div_cpu_dispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/erfinv_cpu_dispatch.h>
#include <ATen/ops/mul_cpu_dispatch.h>
#include <ATen/ops/normal_cpu_dispatch.h>
#include <ATen/ops/uniform_cpu_dispatch.h>
#include <ATen/ops/zero_cpu_dispatch.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <mutex>

namespace host {

constexpr size_t kLeastMapped = 1 << 19;
// Initialisers turn gradients off. Elsewhere a random tensor may be a mask, whose values matter.
constexpr int64_t kLeastHollowWeight = 1 << 18, kLeastHollowDraw = 1 << 20;

struct Range {
  size_t size;
  bool is_hollow = false, is_file = false;
};

inline std::mutex lock;
inline auto& ranges = *new std::map<const char*, Range>;
inline size_t hollow_bytes, peak_bytes;
inline size_t earlier_bytes;  // hollow ones from before this trace, such as a planner's copy of the model

inline size_t resident_bytes() {
  size_t pages, resident = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident;
  return resident * getpagesize();
}

inline size_t used_bytes() {
  earlier_bytes = std::min(earlier_bytes, hollow_bytes);
  return resident_bytes() + hollow_bytes - earlier_bytes;
}

inline void measure() { peak_bytes = std::max(peak_bytes, used_bytes()); }

inline Range* range_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.has_storage()) return nullptr;
  auto* address = static_cast<const char*>(tensor.storage().data());
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  auto& [start, range] = *--after;
  return address < start + range.size ? &range : nullptr;
}

inline bool is_large_float(const at::Tensor& tensor, int64_t least = kLeastHollowWeight) {
  return tensor.numel() >= least && tensor.is_floating_point();
}

inline bool is_hollow(const at::Tensor& tensor) {
  if (!is_large_float(tensor)) return false;
  std::lock_guard guard(lock);
  Range* range = range_of(tensor);
  return range && range->is_hollow;
}

// False if the tensor's memory is not ours to leave empty.
inline bool leave_hollow(const at::Tensor& tensor) {
  std::lock_guard guard(lock);
  Range* range = range_of(tensor);
  if (range && !std::exchange(range->is_hollow, true)) {
    hollow_bytes += range->size;
    measure();
  }
  return range;
}

// A mapped file of weights. The real job reads it through the page cache, which the kernel can take back.
inline void add_file(const char* start, size_t size) {
  std::lock_guard guard(lock);
  ranges.erase(ranges.lower_bound(start), ranges.lower_bound(start + size));
  ranges[start] = {size, true, true};
}

// Without a reservation, so that the kernel grants more than the machine has.
struct Allocator final : c10::Allocator {
  at::DataPtr allocate(size_t size) override {
    if (size < kLeastMapped) {
      void* data = c10::alloc_cpu(size);
      return {data, data, &release, at::kCPU};
    }
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "no address space is left for ", size, " bytes");
    madvise(data, size, MADV_NOHUGEPAGE);
    std::lock_guard guard(lock);
    auto* start = static_cast<const char*>(data);
    ranges.erase(ranges.lower_bound(start), ranges.lower_bound(start + size));  // files that were closed
    ranges[start] = {size};
    return {data, data, &release, at::kCPU};
  }

  static void release(void* data) {
    std::lock_guard guard(lock);
    auto found = ranges.find(static_cast<const char*>(data));
    if (found == ranges.end() || found->second.is_file) return c10::free_cpu(data);
    measure();
    hollow_bytes -= found->second.is_hollow ? found->second.size : 0;
    munmap(data, found->second.size);
    ranges.erase(found);
  }

  at::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

inline bool skips_draw(const at::Tensor& self) {
  int64_t least = at::GradMode::is_enabled() ? kLeastHollowDraw : kLeastHollowWeight;
  return self.dim() > 1 && is_large_float(self, least) && leave_hollow(self);
}

// Fresh pages are zeros already.
inline bool skips_zeroing(const at::Tensor& self) {
  if (is_hollow(self)) return true;
  if (!is_large_float(self) || self.nbytes() != self.storage().nbytes() || !self.is_non_overlapping_and_dense()) return false;
  return leave_hollow(self) && !madvise(self.data_ptr(), self.nbytes(), MADV_DONTNEED);
}

template <class Schema, Schema* kernel, bool (*skips)(const at::Tensor&)>
struct Unless;
template <class... Arguments, at::Tensor& (*kernel)(at::Tensor&, Arguments...), bool (*skips)(const at::Tensor&)>
struct Unless<at::Tensor&(at::Tensor&, Arguments...), kernel, skips> {
  static at::Tensor& call(at::Tensor& self, Arguments... arguments) {
    return skips(self) ? self : kernel(self, arguments...);
  }
};

inline at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (is_hollow(source) && (leave_hollow(self) || self.is_pinned())) return self;
  return at::native::copy_(self, source, non_blocking);
}

inline at::Tensor cat(const at::ITensorListRef& tensors, int64_t dim) {
  bool are_hollow = tensors.size() > 0;
  for (const at::Tensor& each : tensors) are_hollow &= is_hollow(each);
  if (!are_hollow) return at::cpu::cat(tensors, dim);
  at::Tensor result = at::empty_like(at::meta::cat(tensors, dim), at::kCPU);
  return leave_hollow(result), result;
}

// Stands in for the CPU's allocator, and for the kernels that initialise, convert and join weights.
inline void install() {
  c10::SetCPUAllocator(new Allocator, UINT8_MAX);
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard replacing_is_intended(&silent);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
#define SKIP(name, op, kernel, when) library.impl(name, TORCH_FN((Unless<at::_ops::op::schema, at::cpu::kernel, when>::call)))
  SKIP("normal_", normal_, normal_, skips_draw);
  SKIP("uniform_", uniform_, uniform_, skips_draw);
  SKIP("zero_", zero_, zero_, skips_zeroing);
  SKIP("erfinv_", erfinv_, erfinv_, is_hollow);
  SKIP("clamp_", clamp_, clamp_, is_hollow);
  SKIP("mul_.Tensor", mul__Tensor, mul_, is_hollow);
  SKIP("div_.Tensor", div__Tensor, div_, is_hollow);
  SKIP("add_.Tensor", add__Tensor, add_, is_hollow);
#undef SKIP
  library.impl("copy_", TORCH_FN(copy));
  library.impl("cat", TORCH_FN(cat));
}

}  // namespace host
