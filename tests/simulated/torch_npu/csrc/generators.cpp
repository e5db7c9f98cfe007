// Random numbers. As on CUDA and Ascend, the state is a seed and an offset, and the draws are not the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include "device.h"

namespace simulated {
namespace {

struct DeviceGenerator : c10::GeneratorImpl {
  uint64_t own_numbers[2] = {c10::default_rng_seed_val, 0};
  uint64_t* numbers;  // the seed and the offset

  explicit DeviceGenerator(uint64_t* shared = nullptr)
      : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        numbers(shared ? shared : own_numbers) {}

  uint64_t current_seed() const override { return numbers[0]; }
  uint64_t get_offset() const override { return numbers[1]; }
  void set_offset(uint64_t offset) override { numbers[1] = offset; }

  void set_current_seed(uint64_t seed) override {
    numbers[0] = seed;
    numbers[1] = 0;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    Tensor bytes = at::detail::empty_cpu({sizeof own_numbers}, at::kByte);
    std::memcpy(bytes.data_ptr(), numbers, sizeof own_numbers);
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.numel() == sizeof own_numbers, "The RNG state has the wrong size.");
    std::memcpy(numbers, bytes.data(), sizeof own_numbers);
  }

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator;
    std::copy_n(numbers, 2, copy->numbers);
    return copy;
  }
};

// The CPU's generator for one kernel's draws.
at::Generator advance(at::Generator generator) {
  TORCH_CHECK(generator.device().type() == kType, "Expected a 'npu' device type for generator but found '",
              generator.device().type(), "'");
  generator.set_offset(generator.get_offset() + 4);
  uint64_t mixed = (generator.current_seed() * 0x9E3779B97F4A7C15 + generator.get_offset()) * 0xD1342543DE82EF95;
  return at::detail::createCPUGenerator(mixed >> 32);
}

}  // namespace

at::Generator new_generator() { return at::make_generator<DeviceGenerator>(); }

const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<DeviceGenerator>(&state.seed));
  return *generator;
}

void call_with_random_numbers(const c10::OperatorHandle& op, Stack& stack) {
  if (auto index = op.schema().argumentIndexWithName("generator")) {
    stack[*index] = advance(stack[*index].isNone() ? default_generator() : stack[*index].toGenerator());
    return op.callBoxed(stack);
  }
  if (op.schema().name() != "aten::native_dropout") {  // attention has the tag too, but its CPU kernel never draws
    return op.callBoxed(stack);
  }
  at::Generator host = at::detail::getDefaultCPUGenerator();
  auto restore = c10::make_scope_exit([&, saved = host.get_state()] { host.set_state(saved); });
  host.set_state(advance(default_generator()).get_state());
  op.callBoxed(stack);
}

}  // namespace simulated
