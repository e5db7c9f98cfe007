// The `hccl` back end is gloo, which takes only CPU tensors. So collectives get CPU tensors over the same memory.
#include "device.h"

namespace simulated {
namespace {

void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1) {
    return op.redispatchBoxed(keys, stack);
  }
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  std::map<c10::TensorImpl*, Tensor> owners;
  size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) {
      Tensor host = on_host(tensor);
      owners[host.unsafeGetTensorImpl()] = tensor;
      return host;
    });
  }
  count(state.kernels);
  op.redispatchBoxed(keys, stack);
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& host) { return owners.at(host.unsafeGetTensorImpl()); });
  }
}

}  // namespace

// PyTorch has kernels of its own for these on PrivateUse1, and BackendSelect is the key just above it.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (const auto& op : c10::Dispatcher::singleton().getAllOpNames()) {
    if (op.name.starts_with("c10d::") && op.overload_name.empty()) {
      m.impl(op.name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_collective>());
    }
  }
}

}  // namespace simulated
