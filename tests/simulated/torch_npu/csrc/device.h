// What the parts of the simulated device share.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <functional>
#include <mutex>

namespace simulated {

using at::Tensor;
using torch::jit::Stack;

constexpr auto kType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kType, 0);

// _library.py lays a ctypes structure over this, field for field.
struct State {
  int64_t kernels, to_device, to_host, synchronisations, unordered_reads, live_bytes, peak_bytes;
  int64_t matmul_hf32, conv_hf32, silent_hf32, no_float64, poison, late_copies;
  uint64_t seed, offset;  // of the default generator
};
extern "C" State simulated_state;
inline State& state = simulated_state;

// Autograd runs the backward pass on a thread of its own. Nothing that takes the GIL may run under this lock.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

inline void count(int64_t& counter) {
  Lock lock(mutex);
  ++counter;
}

// A place in a stream's queue.
struct Moment {
  c10::StreamId stream = 0;
  int64_t tick = 0;
};

// memory.cpp
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
Moment* last_write(const Tensor& tensor);  // null if the device did not allocate its memory
Tensor on_host(const Tensor& tensor);      // a CPU tensor over the same memory

// streams.cpp
void launch(at::TensorList reads, at::TensorList writes);
void wait_for_current_stream(const char* reason);
void copy_later(const Tensor& destination, const Tensor& source);
void land_copies_into(const Tensor& tensor);

// graphs.cpp
bool is_capturing();
void capture_old_values(const Tensor& host_tensor);
void capture_work(std::function<void()> work);

// generators.cpp
at::Generator new_generator();
const at::Generator& default_generator();
void call_with_random_numbers(const c10::OperatorHandle& op, Stack& stack);

// Applies `change` to each defined tensor of an argument or a result. A list is copied, since its owner keeps it.
inline c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? change(value.toTensor()) : value;
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    list.set(i, map_tensors(list.get(i), change));
  }
  return list;
}

inline std::vector<Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<Tensor> found;
  for (const auto& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      found.push_back(value.toTensor());
    } else if (value.isList()) {
      auto inner = tensors_in(value.toListRef());
      found.insert(found.end(), inner.begin(), inner.end());
    }
  }
  return found;
}

}  // namespace simulated
