// Autocast, with the lists of operators that PyTorch keeps for CUDA and for other back ends.
#include <ATen/autocast_mode.h>

#include "device.h"

namespace simulated {
namespace {

enum class Policy { kLower, kFloat32, kFloat32Result, kWidest };

template <Policy policy>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::AutocastPrivateUse1);
  size_t size = op.schema().arguments().size();
  auto arguments = stack->end() - size;
  if (policy == Policy::kFloat32Result) {
    auto& dtype = arguments[*op.schema().argumentIndexWithName("dtype")];
    if (dtype.isNone() && at::autocast::is_eligible(arguments->toTensor(), kType)) {
      dtype = at::kFloat;
    }
    return op.callBoxed(stack);
  }
  auto dtype = policy == Policy::kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(kType);
  if (policy == Policy::kWidest) {
    dtype = at::autocast::prioritize(dtype, at::TensorList(tensors_in(torch::jit::last(*stack, size))), kType);
  }
  for (auto argument = arguments; argument != stack->end(); ++argument) {
    *argument = map_tensors(*argument, [&](const Tensor& own) { return at::autocast::cached_cast(dtype, own, kType); });
  }
  op.callBoxed(stack);
}

template <Policy policy>
void register_autocast(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<policy>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

#define OPERATOR_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  register_autocast<Policy::kLower>(m, {AT_FORALL_LOWER_PRECISION_FP(OPERATOR_NAME)});
  register_autocast<Policy::kFloat32>(m, {AT_FORALL_FP32(OPERATOR_NAME)});
  register_autocast<Policy::kFloat32Result>(m, {AT_FORALL_FP32_SET_OPT_DTYPE(OPERATOR_NAME)});
  register_autocast<Policy::kWidest>(m, {AT_FORALL_PROMOTE(OPERATOR_NAME)});
}

}  // namespace simulated
