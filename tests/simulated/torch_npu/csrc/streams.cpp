// Streams and events. Every kernel runs at once; vector clocks tell what a real device would have finished.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <map>

#include "device.h"

namespace simulated {
namespace {

using Clock = std::map<c10::StreamId, int64_t>;  // for each stream, the last tick that is known to be over

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct LateCopy {
  Moment moment;
  Tensor destination, values;
};

thread_local c10::StreamId current_stream = 0;
c10::StreamId last_stream = 0;
auto& stream_clocks = *new std::map<c10::StreamId, Clock>;
auto& host_clock = *new Clock;
auto& late_copies = *new std::vector<LateCopy>;

void merge(Clock& into, const Clock& from) {
  for (auto [stream, tick] : from) {
    into[stream] = std::max(into[stream], tick);
  }
}

Clock clock_of(c10::StreamId stream) {
  Lock lock(mutex);
  return stream_clocks[stream];
}

void land(const std::function<bool(const LateCopy&)>& is_due) {
  std::vector<LateCopy> due, waiting;
  {
    Lock lock(mutex);
    for (auto& copy : late_copies) {
      (is_due(copy) ? due : waiting).push_back(std::move(copy));
    }
    late_copies.swap(waiting);
  }
  // The device writes to the host unseen: no mode is called, and no version changes.
  c10::impl::ExcludeDispatchKeyGuard unseen(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks);
  for (auto& copy : due) {
    copy.destination.copy_(copy.values);
  }
}

void host_learns(const Clock& clock, const char* reason) {
  TORCH_CHECK(!is_capturing(), reason, " is not permitted when a stream is capturing");
  {
    Lock lock(mutex);
    merge(host_clock, clock);
  }
  land([](const LateCopy& copy) { return copy.moment.tick <= host_clock[copy.moment.stream]; });
}

void host_waits(const Clock& clock, const char* reason) {
  count(state.synchronisations);
  host_learns(clock, reason);
}

c10::Stream stream_with(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return stream_with(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_with(0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  bool isStreamCapturing(const c10::Stream&) const override { return is_capturing(); }

  c10::Stream getNewStream(c10::Device, int) const override {
    Lock lock(mutex);
    return stream_with(++last_stream);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with(std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(*event);
    *event = new Event{clock_of(stream.id()), std::chrono::steady_clock::now()};
  }

  void block(void* event, const c10::Stream& stream) const override {
    Lock lock(mutex);
    merge(stream_clocks[stream.id()], clock_of_event(event));
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(second)->time - static_cast<Event*>(first)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  // A query finds the work done, and does not count as waiting.
  bool queryEvent(void* event) const override {
    host_learns(clock_of_event(event), "Querying an event");
    return true;
  }

  bool queryStream(const c10::Stream& stream) const override {
    host_learns(clock_of(stream.id()), "Querying a stream");
    return true;
  }

  void synchronizeEvent(void* event) const override { host_waits(clock_of_event(event), "Synchronising an event"); }

  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits(clock_of(stream.id()), "Synchronising a stream");
  }

  void synchronizeDevice(c10::DeviceIndex) const override {
    Clock all;
    for (c10::StreamId stream = 0; stream <= last_stream; ++stream) {
      merge(all, clock_of(stream));
    }
    host_waits(all, "Synchronising the device");
  }

  static Clock clock_of_event(void* event) { return event ? static_cast<Event*>(event)->clock : Clock(); }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return new_generator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    auto data = device_allocator()->allocate(bytes);
    if (size_t kept = std::min(bytes, storage.nbytes())) {
      device_allocator()->copy_data(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace

void launch(at::TensorList reads, at::TensorList writes) {
  Lock lock(mutex);
  Clock& clock = stream_clocks[current_stream];
  merge(clock, host_clock);
  for (const auto& tensor : reads) {
    if (Moment* written = last_write(tensor); written && written->tick > clock[written->stream]) {
      ++state.unordered_reads;
    }
  }
  Moment now{current_stream, ++clock[current_stream]};
  for (const auto& tensor : writes) {
    if (Moment* written = last_write(tensor)) {
      *written = now;
    }
  }
}

void wait_for_current_stream(const char* reason) { host_waits(clock_of(current_stream), reason); }

void copy_later(const Tensor& destination, const Tensor& source) {
  LateCopy copy{{current_stream, clock_of(current_stream)[current_stream]}, destination, source.clone()};
  Lock lock(mutex);
  late_copies.push_back(std::move(copy));
}

void land_copies_into(const Tensor& tensor) {
  land([&](const LateCopy& copy) {
    return copy.destination.is_alias_of(tensor) &&
           copy.moment.tick <= stream_clocks[current_stream][copy.moment.stream];
  });
}

}  // namespace simulated
