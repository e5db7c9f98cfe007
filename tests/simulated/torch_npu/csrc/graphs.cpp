// Graph capture. Captured kernels run, so that their shapes are known, and their writes are undone at the end.
#include <atomic>

#include "device.h"

namespace simulated {
namespace {

struct Graph {
  std::vector<std::function<void()>> work;
  std::vector<std::pair<Tensor, Tensor>> old_values;
};

std::atomic<Graph*> capturing = nullptr;

// These run from ctypes, outside the dispatcher, where the job's modes and autocast would otherwise apply.
struct BelowTheJob {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::python_ks};
};

}  // namespace

bool is_capturing() { return capturing != nullptr; }

void capture_old_values(const Tensor& host_tensor) {
  if (Graph* graph = capturing) {
    graph->old_values.emplace_back(host_tensor.alias(), host_tensor.clone());
  }
}

void capture_work(std::function<void()> work) { capturing.load()->work.push_back(std::move(work)); }

extern "C" {

bool simulated_is_capturing() { return is_capturing(); }

void* simulated_begin_capture() { return capturing = new Graph; }

void simulated_end_capture() {
  BelowTheJob below;
  auto& old_values = capturing.exchange(nullptr)->old_values;
  for (; !old_values.empty(); old_values.pop_back()) {
    old_values.back().first.copy_(old_values.back().second);
  }
}

// Returns the error of a kernel that failed, or null.
const char* simulated_replay(void* graph) {
  static std::string error;
  BelowTheJob below;
  count(state.kernels);
  launch({}, {});
  try {
    for (auto& work : static_cast<Graph*>(graph)->work) {
      work();
    }
  } catch (const std::exception& failure) {
    return (error = failure.what()).c_str();
  }
  return nullptr;
}

void simulated_free_graph(void* graph) { delete static_cast<Graph*>(graph); }
}

}  // namespace simulated
