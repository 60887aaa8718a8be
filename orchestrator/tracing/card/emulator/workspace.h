// The workspace that cuDNN's first choice of engine takes. Its heuristics are closed, so these rules are
// derived from allocator traces of an H100 and an H200 under cuDNN 9.19. They know shapes and nothing else.
#pragma once
#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace workspace {

struct Tensor {
  std::vector<int64_t> shape, stride;
  int64_t item = 4;

  int64_t count(size_t from = 0) const {
    int64_t product = 1;
    for (size_t axis = from; axis < shape.size(); axis++) product *= shape[axis];
    return product;
  }
  int64_t bytes() const { return count() * item; }
};

enum class Pass { kForward, kData, kFilter };

struct Convolution {
  Pass pass;
  Tensor x, w, y;

  int64_t batch() const { return x.shape[0]; }
  int64_t inputs() const { return x.shape[1]; }
  int64_t outputs() const { return y.shape[1]; }
  int64_t window() const { return w.count(2); }
  int64_t operands() const { return x.bytes() + w.bytes() + y.bytes(); }
  bool is_depthwise() const { return w.shape[1] == 1 && inputs() > 1; }
  bool is_grouped() const { return w.shape[1] != inputs(); }
  bool is_first_layer() const { return inputs() <= 4; }
  bool is_strided() const { return 2 * y.count(2) <= x.count(2) && x.shape.back() - y.shape.back() >= w.shape.back(); }
  bool is_channels_last() const { return y.stride[1] == 1 && y.stride.back() > 1; }
  bool is_square(int side) const { return w.shape.size() == 4 && w.shape[2] == side && w.shape[3] == side; }
};

// Tensor cores read channels-last in groups of 16 bytes, so other operands are padded and transposed.
inline int64_t with_tensor_cores(const Convolution& c) {
  constexpr int64_t kPartialSums = 4 << 20;
  int64_t lanes = 16 / c.x.item, padded_x = c.x.bytes() / c.inputs() * ((c.inputs() + lanes - 1) / lanes * lanes);
  int64_t sums = c.pass == Pass::kFilter ? kPartialSums : 0;
  if (c.is_depthwise()) return 0;
  if (c.is_first_layer() && c.pass == Pass::kForward && c.window() < 49 && !c.is_channels_last()) return 0;
  if (c.is_channels_last()) return (c.is_first_layer() ? padded_x : 0) + sums;
  // A 1x1 convolution is a matrix product as it lies. A small filter's gradient is made for each example apart.
  if (c.window() == 1 && !c.is_strided() && !c.is_grouped() && c.x.count(2) > 1) {
    int64_t for_each_example = c.batch() * c.w.count() * 4;
    if (c.pass != Pass::kFilter && c.x.count(2) % 4 == 0) return 0;
    bool is_small = c.w.count() < 1 << 20 && for_each_example <= 256 << 20, is_thin = c.x.item == 4 && c.inputs() < 32;
    if (c.pass == Pass::kFilter && is_small && !is_thin) return for_each_example;
  }
  if (c.is_first_layer() && c.x.item == 4 && c.pass == Pass::kForward) return c.operands();
  return padded_x + c.w.bytes() + c.y.bytes() + (c.window() > 1 ? sums : 0);
}

// Bytes of one real plane after a Fourier transform of this side.
inline int64_t spectrum(int64_t side) { return side * (side / 2 + 1) * 8; }

// Without tensor cores, small windows at stride 1 go through a Fourier or a Winograd transform.
inline int64_t in_fp32(const Convolution& c) {
  if (c.is_grouped() || c.is_first_layer()) return 0;
  int64_t filters = c.inputs() * c.outputs(), side = c.x.shape.back();
  int64_t transposed = c.is_channels_last() && c.window() > 4 ? c.operands() : 0;
  if (c.is_strided() || !(c.is_square(3) || c.is_square(5))) {
    bool is_deep = c.w.count() >= 1 << 18 && c.y.count(2) <= 256;
    return c.pass == Pass::kFilter && is_deep && !c.is_channels_last() ? c.x.bytes() + c.y.bytes() : transposed;
  }
  if (c.pass == Pass::kFilter) {
    int64_t step = c.is_square(3) ? 4 : 9, tile = step + c.w.shape[2] - 1;
    int64_t tiles = c.batch() * ((c.y.shape[2] + step - 1) / step) * ((c.y.shape[3] + step - 1) / step);
    int64_t size = tile * tile * (tiles * (c.inputs() + c.outputs()) + filters) * 4;
    return transposed + (size < INT32_MAX ? size : 0);
  }
  if (c.pass == Pass::kData) {  // in tiles of 32, with two sets in flight if an image has several
    int64_t planes = filters + c.batch() * (c.inputs() + c.outputs()) * (side > 32 ? 2 : 1);
    return transposed + (side > 16 && c.is_square(3) ? spectrum(32) * planes : 0);
  }
  int64_t padded = std::max<int64_t>(16, std::bit_ceil(uint64_t(side + c.w.shape[2] - 1)));
  bool pays = padded <= 32 ? c.x.count() * c.window() >= 24'000'000 : padded == 64 && (c.inputs() >= 256 || c.is_channels_last());
  return transposed + (pays ? spectrum(padded) * 2 * (filters + c.batch() * c.inputs()) + c.w.bytes() : 0);
}

// Fused attention, from the tensors of its graph. cuDNN's front end, which is part of torch, sizes the query's
// gradient. Under grouped-query attention, backward also holds those of key and value once for each head.
inline int64_t of_attention(const std::vector<Tensor>& tensors) {
  constexpr int64_t kCounters = 256;
  int64_t heads = 0, width = INT64_MAX, halves = 0, shared = 0;
  auto is_operand = [](const Tensor& each) { return each.item == 2 && each.shape.size() == 4 && each.count() > 1; };
  for (const Tensor& each : tensors)
    if (is_operand(each)) halves++, heads = std::max(heads, each.shape[1]), width = std::min(width, each.shape[3]);
  for (const Tensor& each : tensors)
    if (is_operand(each) && each.shape[1] < heads && each.shape[3] == width) shared = 2 * each.bytes() / each.shape[1] * heads;
  return kCounters + (halves >= 8 ? shared : 0);
}

// Only the channels-last kernels in half precision take any.
inline int64_t of_batch_norm(const Tensor& x, bool is_backward) {
  return x.item == 2 && x.stride[1] == 1 ? x.count() / (is_backward ? 12 : 20) : 0;
}

}  // namespace workspace
