// Tells torch that there is one device with one stream. Torch's Python form of this would run
// signal handlers inside functions that must not throw, so a restart could end the process.
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

struct Guard : impl::DeviceGuardImplInterface {
  static Device only() { return {DeviceType::PrivateUse1, 0}; }
  DeviceType type() const override { return DeviceType::PrivateUse1; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return only(); }
  Device exchangeDevice(Device) const override { return only(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, only()); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

extern "C" void install() {
  impl::device_guard_impl_registry[static_cast<size_t>(DeviceType::PrivateUse1)] = new Guard;
}
