// The operators. Each runs the CPU's kernel on the device's memory.
#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/native/transformers/attention.h>

#include <map>
#include <set>

#include "device.h"

namespace simulated {
namespace {

auto& unsupported = *new std::set<std::pair<std::string, std::string>>;  // operators and dtypes

// `aten::add_` gives `add`.
std::string short_name(const c10::OperatorHandle& op) {
  std::string name = op.schema().name().substr(op.schema().name().find("::") + 2);
  return name.ends_with('_') && !name.ends_with("__") ? name.substr(0, name.size() - 1) : name;
}

void check_arguments(const std::string& name, at::TensorList tensors) {
  bool takes_host_indices = name == "index" || name == "index_put" || name == "_index_put_impl";
  for (const auto& tensor : tensors) {
    TORCH_CHECK(!tensor.is_cpu() || tensor.dim() == 0 || takes_host_indices,
                "Expected all tensors to be on the same device, but found at least two devices, npu:0 and cpu, in ",
                name);
    if (!unsupported.empty() && !tensor.is_cpu()) {
      std::string dtype(c10::getDtypeNames(tensor.scalar_type()).first);
      TORCH_CHECK(!unsupported.contains({name, dtype}), name, " is not implemented for ", dtype, " on this device");
    }
  }
}

// Whether the host needs the values, for the result or for its shape.
bool reads_values_back(const c10::OperatorHandle& op, const std::string& name, const Stack& arguments) {
  if (name == "index") {
    auto indices = tensors_in(arguments[1]);
    return std::ranges::any_of(indices, [](const Tensor& index) { return index.scalar_type() == at::kBool; });
  }
  if (name == "repeat_interleave") {
    return arguments[1].isNone();
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

// HF32 keeps 11 of float32's 23 bits of mantissa.
Tensor rounded_to_hf32(const Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat) {
    return tensor;
  }
  Tensor rounded = tensor.clone();
  auto* bits = static_cast<uint32_t*>(rounded.data_ptr());
  for (int64_t i = 0; i < rounded.numel(); ++i) {
    bool is_finite = (bits[i] & 0x7F800000) != 0x7F800000;
    bits[i] = is_finite ? (bits[i] + 0x800) & ~0xFFFu : bits[i];
  }
  return rounded;
}

void round_factors(const std::string& name, Stack& arguments) {
  static const std::map<std::string, std::vector<int>> factors = {
      {"mm", {0, 1}},     {"bmm", {0, 1}},   {"addmm", {1, 2}},       {"baddbmm", {1, 2}},
      {"addbmm", {1, 2}}, {"addmv", {1, 2}}, {"convolution", {0, 1}}, {"convolution_backward", {0, 1, 2}},
  };
  bool is_allowed = state.silent_hf32 || (name.starts_with("convolution") ? state.conv_hf32 : state.matmul_hf32);
  if (auto found = factors.find(name); is_allowed && found != factors.end()) {
    for (int index : found->second) {
      arguments[index] = rounded_to_hf32(arguments[index].toTensor());
    }
  }
}

Stack run_on_host(const c10::OperatorHandle& op, Stack stack) {
  round_factors(short_name(op), stack);
  op.hasTag(at::Tag::nondeterministic_seeded) ? call_with_random_numbers(op, stack) : op.callBoxed(stack);
  return stack;
}

Tensor unwritten_like(const Tensor& host) {
  auto keys = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  auto strides = host.is_non_overlapping_and_dense() ? host.strides().vec()
                                                     : at::infer_dense_strides(host.sizes(), host.strides());
  return at::detail::empty_strided_generic(host.sizes(), strides, device_allocator(), keys, host.scalar_type());
}

// A kernel may have resized its `out` argument.
void follow_resize(const Tensor& tensor, const Tensor& host) {
  if (tensor.sizes() != host.sizes() || tensor.data_ptr() != host.data_ptr()) {
    tensor.resize_(host.sizes());
    on_host(tensor).copy_(host.clone());
  }
}

void run_kernel(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  const auto& formals = op.schema().arguments();
  const std::string name = short_name(op);
  Stack arguments = torch::jit::pop(*stack, formals.size());
  check_arguments(name, tensors_in(arguments));
  bool waits = reads_values_back(op, name, arguments);

  // A tensor that is passed twice must be one tensor on the host too.
  std::map<c10::TensorImpl*, Tensor> hosts, owners;
  auto host_of = [&](const Tensor& tensor) {
    auto [entry, is_new] = hosts.try_emplace(tensor.unsafeGetTensorImpl());
    if (is_new) {
      entry->second = on_host(tensor);
    }
    return entry->second;
  };
  std::vector<Tensor> reads, writes;
  for (size_t i = 0; i < formals.size(); ++i) {
    // Batch norm changes its running statistics, though its schema does not say so.
    bool is_written = formals[i].alias_info() && formals[i].alias_info()->isWrite();
    bool is_statistic = formals[i].name().starts_with("running_");
    for (const auto& tensor : tensors_in(arguments[i])) {
      if (!formals[i].is_out()) {
        reads.push_back(tensor);
      }
      if (is_written || is_statistic) {
        writes.push_back(tensor);
        capture_old_values(host_of(tensor));
      }
      if (is_written) {
        owners[host_of(tensor).unsafeGetTensorImpl()] = tensor;
      }
    }
    arguments[i] = arguments[i].isDevice() ? c10::Device(at::kCPU) : map_tensors(arguments[i], host_of);
  }

  Stack results = run_on_host(op, arguments);
  for (const auto& tensor : writes) {
    follow_resize(tensor, host_of(tensor));
  }
  Stack targets;
  for (const auto& result : results) {
    stack->push_back(map_tensors(result, [&](const Tensor& host) {
      if (auto owner = owners.find(host.unsafeGetTensorImpl()); owner != owners.end()) {
        return owner->second;
      }
      writes.push_back(unwritten_like(host));
      on_host(writes.back()).copy_(host);
      return writes.back();
    }));
    targets.push_back(is_capturing() ? map_tensors(stack->back(), on_host) : c10::IValue());
  }

  count(name == "_local_scalar_dense" ? state.to_host : state.kernels);
  launch(reads, writes);
  if (waits) {
    wait_for_current_stream("Reading a value on the host");
  }
  if (is_capturing()) {
    capture_work([op, arguments, targets = tensors_in(targets)] {
      auto values = tensors_in(run_on_host(op, arguments));
      for (size_t i = 0; i < targets.size(); ++i) {
        targets[i].copy_(values[i]);
      }
    });
  }
}

// For operators that change only shapes, strides and storages.
void run_without_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

Tensor copy_from(const Tensor& source, const Tensor& destination, bool non_blocking) {
  if (!destination.numel()) {
    return destination;
  }
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  count(source.is_cpu() ? state.to_device : destination.is_cpu() ? state.to_host : state.kernels);
  launch(source, destination);
  if (source.is_cpu() != destination.is_cpu() && !non_blocking) {
    wait_for_current_stream("A blocking copy");
  }
  Tensor from = on_host(source), to = on_host(destination);
  if (source.is_cpu()) {
    land_copies_into(source);
  }
  if (is_capturing()) {
    capture_old_values(to);
    capture_work([from, to] { to.copy_(from); });
  }
  if (destination.is_cpu() && non_blocking && state.late_copies && !is_capturing()) {
    copy_later(to, from);
  } else {
    to.copy_(from);
  }
  return destination;
}

// As torch_npu: a cast alone never gives float64, but a move or a factory does.
Tensor to_copy(const Tensor& tensor, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
               std::optional<at::Device> device, std::optional<bool> pinned, bool non_blocking,
               std::optional<at::MemoryFormat> format) {
  if (state.no_float64 && dtype == at::kDouble && tensor.scalar_type() != at::kDouble && !layout && !device) {
    dtype = at::kFloat;
  }
  return at::native::_to_copy(tensor, dtype, layout, device, pinned, non_blocking, format);
}

Tensor filled_if_deterministic(Tensor tensor) {
  if (at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory()) {
    at::native::fill_empty_deterministic_(tensor);
  }
  return tensor;
}

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  auto keys = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  return filled_if_deterministic(
      at::detail::empty_generic(sizes, device_allocator(), keys, c10::dtype_or_default(dtype), format));
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  auto keys = c10::DispatchKeySet(c10::DispatchKey::PrivateUse1);
  return filled_if_deterministic(
      at::detail::empty_strided_generic(sizes, strides, device_allocator(), keys, c10::dtype_or_default(dtype)));
}

// Attention is one fused kernel wherever it is on the CPU.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double dropout, bool is_causal, std::optional<double> scale, bool is_grouped) {
  auto host = [](const Tensor& tensor) { return on_host(tensor).set_requires_grad(tensor.requires_grad()); };
  return at::native::_fused_sdp_choice_cpp(host(query), host(key), host(value),
                                           mask && mask->defined() ? std::optional(host(*mask)) : std::nullopt, dropout,
                                           is_causal, scale, is_grouped);
}

const bool has_attention = (at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention), true);

}  // namespace

extern "C" void simulated_clear_unsupported() { unsupported.clear(); }
extern "C" void simulated_add_unsupported(const char* name, const char* dtype) { unsupported.emplace(name, dtype); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("_to_copy", to_copy);
  // As torch_npu: `Module.to` then moves a parameter in place, and tied weights stay tied.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor& first, const Tensor& second) {
    auto is_dense = [](const Tensor& own) {
      return own.layout() == at::kStrided && (own.is_cpu() || own.is_privateuseone());
    };
    return is_dense(first) && is_dense(second);
  });
  m.impl("record_stream", [](Tensor&, at::Stream) {});
  for (const char* name :
       {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to",
        "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_without_kernel>());
  }
  // PyTorch would otherwise refuse these, or make them of many kernels.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm",
                           "silu_backward", "mish_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
}

}  // namespace simulated
