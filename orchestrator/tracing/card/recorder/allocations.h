// Every request to torch's caching allocator, in the form that `Trace` has.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>
#include <set>
#include <unordered_map>
#include <vector>

// How much is known of an allocation's values. A result is as unknown as its operator's inputs.
enum class Contents : uint8_t {
  kKnown,
  kAssumed,  // computed from a number that stands in for an unknown one
  kEven,     // computed from choices, as of experts, that were dealt out evenly
  kUnknown,
  kBlank,  // never written
};

struct Allocations {
  std::recursive_mutex lock;
  std::vector<int64_t> sizes, streams, events;
  std::vector<Contents> contents;
  std::vector<int64_t> releases;  // the events before which the cache was emptied
  std::set<int64_t> graph_streams;
  bool is_expandable = false;

  std::unordered_map<size_t, int64_t> live;
  std::unordered_map<void*, int64_t> stream_numbers{{nullptr, 0}};

  // -1 for a tensor that is elsewhere, or older than the recording.
  int64_t find(const void* address) {
    std::lock_guard guard(lock);
    auto found = live.find(reinterpret_cast<size_t>(address));
    return found == live.end() ? -1 : found->second;
  }
  int64_t find(const at::Tensor& tensor) { return tensor.is_cuda() ? find(tensor.storage().data()) : -1; }

  void clear() {
    std::lock_guard guard(lock);
    sizes = streams = events = releases = {};
    contents = {}, graph_streams = {}, live = {}, stream_numbers = {{nullptr, 0}};
  }

  template <class Entry>
  void record(const Entry& entry) {
    std::lock_guard guard(lock);
    if (entry.action_ == Entry::ALLOC) {
      auto* handle = static_cast<cudaStream_t>(entry.stream_);
      int64_t stream = stream_numbers.try_emplace(handle, stream_numbers.size()).first->second;
      cudaStreamCaptureStatus capture;
      if (stream && cudaStreamIsCapturing(handle, &capture) == cudaSuccess && capture) graph_streams.insert(stream);
      events.push_back(live[entry.addr_] = sizes.size());
      sizes.push_back(entry.size_), streams.push_back(stream), contents.push_back(Contents::kBlank);
    } else if (entry.action_ == Entry::FREE_COMPLETED) {
      if (auto freed = live.extract(entry.addr_)) events.push_back(~freed.mapped());
    } else if (entry.action_ == Entry::SEGMENT_FREE || entry.action_ == Entry::SEGMENT_UNMAP) {
      if (releases.empty() || releases.back() != int64_t(events.size())) releases.push_back(events.size());
    } else if (entry.action_ == Entry::SEGMENT_MAP) {
      is_expandable = true;
    }
  }
};

inline Allocations& allocations = *new Allocations;  // it outlives the tensors that die at exit
