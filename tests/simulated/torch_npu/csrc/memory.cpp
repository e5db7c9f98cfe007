// Device memory and pinned memory. Both are host memory, with accounts kept.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>

#include "device.h"

namespace simulated {

State simulated_state{};

namespace {

constexpr int64_t kGranule = 512;  // as the caching allocators of CUDA and Ascend round
constexpr size_t kCapacity = size_t{16} << 30;

struct Block {
  void* data;
  int64_t bytes;
  Moment written;
};

// `npu/memory.py` reads these as triples.
struct HistoryEntry {
  int64_t is_allocation, address, bytes;
};

auto& history = *new std::vector<HistoryEntry>;
bool keeps_history = false;
int64_t allocations = 0, releases = 0;

void account(bool is_allocation, const Block& block) {
  if (!block.data) {
    return;
  }
  Lock lock(mutex);
  ++(is_allocation ? allocations : releases);
  state.live_bytes += is_allocation ? block.bytes : -block.bytes;
  state.peak_bytes = std::max(state.peak_bytes, state.live_bytes);
  if (keeps_history) {
    history.push_back({is_allocation, reinterpret_cast<int64_t>(block.data), block.bytes});
  }
}

void* unwritten(size_t bytes) {
  void* data = c10::alloc_cpu(bytes);
  if (data && state.poison >= 0) {
    std::memset(data, static_cast<int>(state.poison), bytes);
  }
  return data;
}

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  account(false, *block);
  c10::free_cpu(block->data);
  delete block;
}

struct DeviceMemory : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK_WITH(OutOfMemoryError, bytes + state.live_bytes <= kCapacity, "NPU out of memory. Tried to allocate ",
                     bytes, " bytes");
    int64_t rounded = (static_cast<int64_t>(bytes) + kGranule - 1) / kGranule * kGranule;
    auto* block = new Block{unwritten(rounded), rounded, {}};
    account(true, *block);
    return {block->data, block, &free_block, kDevice};
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes}) {
      (*bytes)[0].current = state.live_bytes;
      (*bytes)[0].peak = state.peak_bytes;
    }
    stats.allocation[0].allocated = allocations;
    stats.allocation[0].freed = releases;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {kCapacity - state.live_bytes, kCapacity};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  void resetPeakStats(c10::DeviceIndex) override { state.peak_bytes = state.live_bytes; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
};

auto& pinned_sizes = *new std::map<const char*, size_t>;

void free_pinned(void* data) {
  Lock lock(mutex);
  pinned_sizes.erase(static_cast<const char*>(data));
  c10::free_cpu(data);
}

struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = unwritten(bytes);
    Lock lock(mutex);
    pinned_sizes[static_cast<const char*>(data)] = bytes;
    return {data, data, &free_pinned, c10::Device(at::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

}  // namespace

extern "C" void simulated_keep_history(bool keeps) {
  Lock lock(mutex);
  keeps_history = keeps;
  history.clear();
}

extern "C" size_t simulated_read_history(HistoryEntry* into, size_t capacity) {
  Lock lock(mutex);
  std::copy_n(history.begin(), std::min(capacity, history.size()), into);
  return history.size();
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceMemory;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedMemory;
  return allocator;
}

bool is_pinned(const void* address) {
  Lock lock(mutex);
  auto* byte = static_cast<const char*>(address);
  auto after = pinned_sizes.upper_bound(byte);
  return after != pinned_sizes.begin() && byte < std::prev(after)->first + std::prev(after)->second;
}

Moment* last_write(const Tensor& tensor) {
  auto* block = tensor.storage().data_ptr().cast_context<Block>(&free_block);
  return block ? &block->written : nullptr;
}

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  const auto& storage = tensor.storage();
  TORCH_CHECK(storage.data() || !tensor.numel(), "The tensor's device memory was freed.");
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), release, c10::Device(at::kCPU));
  // Resizable, because a kernel may resize its `out` argument.
  c10::Storage shared({}, storage.nbytes(), std::move(data), c10::GetAllocator(at::kCPU), true);
  auto host = at::detail::make_tensor<c10::TensorImpl>(std::move(shared), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

REGISTER_ALLOCATOR(kType, device_allocator())

}  // namespace simulated
