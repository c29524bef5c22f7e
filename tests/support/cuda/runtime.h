// What torch asks of a device's runtime: memory, streams, events and random generators.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/GeneratorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "ordering.h"

namespace simulation {

using c10::Device, c10::DeviceIndex, c10::Stream;

constexpr int POISON = 0xFF;  // NaN in every floating type, and -1 in the signed integers.

inline int gpu_count;
inline thread_local int current_gpu = 0;
inline thread_local c10::StreamId current_ids[MAX_GPUS] = {};
inline at::Generator* default_generators = new at::Generator[MAX_GPUS];

// Python's listener. It returns nonzero if `set_sync_debug_mode` forbids what happened.
inline int (*listener)(const char* kind, const char* what);
inline void report(const char* kind, const char* what) {
  TORCH_CHECK(!listener(kind, what), "called a synchronizing CUDA operation");
}

inline int index_of(Device device) { return device.has_index() ? device.index() : current_gpu; }
inline Device gpu(int index) { return Device(c10::kCUDA, index); }
inline int number_of(Stream stream) { return stream.id() ? stream.id() : stream.device_index(); }
inline int current_stream(int index) { return current_ids[index] ? current_ids[index] : index; }

inline char* poisoned(size_t size) {
  size_t padded = (size / 64 + 1) * 64;
  return static_cast<char*>(memset(aligned_alloc(64, padded), POISON, padded));
}

// One GPU's bytes in this process. As in torch, what is freed stays reserved until `empty_cache`.
struct Usage {
  long allocated, peak, reserved, peak_reserved;

  void add(long bytes) {
    peak = std::max(peak, allocated += bytes);
    peak_reserved = std::max(peak_reserved, reserved = std::max(reserved, allocated));
  }
};
inline Usage usage[MAX_GPUS] = {};

struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, gpu(current_gpu)};
    int stream = current_stream(current_gpu);
    Lock lock(state.mutex);
    usage[current_gpu].add(size);
    auto reused = state.freed_in_use.extract({stream, size});
    Block* block = reused ? reused.mapped() : new Block{poisoned(size), size, stream};
    return {block->data, block, release, gpu(current_gpu)};
  }
  static void release(void* context) {
    Block* block = static_cast<Block*>(context);
    Lock lock(state.mutex);
    usage[state.gpu_of_stream[block->stream]].add(-long(block->size));
    if (is_in_use_elsewhere(*block)) {
      block->recorded.clear();
      state.freed_in_use.insert({{block->stream, block->size}, block});
    } else {
      free(block->data);
      delete block;
    }
  }
  static Block* block_of(const c10::DataPtr& data) { return data.cast_context<Block>(release); }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    char* data = poisoned(size);
    Lock lock(state.mutex);
    state.pinned[data] = size;
    return {data, data, release, Device(c10::kCPU)};
  }
  static void release(void* context) {
    char* data = static_cast<char*>(context);
    Lock lock(state.mutex);
    char* end = data + state.pinned.extract(data).mapped();
    std::erase_if(state.transfers,
                  [&](auto& each) { return data <= each.pinned && each.pinned < end; });
    free(data);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

inline c10::Allocator* device_memory = new DeviceMemory;
inline c10::Allocator* pinned_memory = new PinnedMemory;

// An event is the clock of the stream that recorded it.
struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  Device getDevice() const override { return gpu(current_gpu); }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < gpu_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, gpu(index_of(device)), current_ids[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, gpu(index_of(device)));
  }
  Stream getNewStream(Device device, int) const override {
    Lock lock(state.mutex);
    int number = state.gpu_of_stream.size();
    state.gpu_of_stream[number] = index_of(device);
    return Stream(Stream::UNSAFE, gpu(index_of(device)), number);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_ids[stream.device_index()] = stream.id();
    return before;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    Lock lock(state.mutex);
    if (Block* block = DeviceMemory::block_of(data)) block->recorded.insert(number_of(stream));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Lock lock(state.mutex);
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = state.streams[number_of(stream)];
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(state.mutex);
    if (event) state.streams[number_of(stream)].join(*static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }

  bool queryEvent(void* event) const override {
    Lock lock(state.mutex);
    return !event || query(*static_cast<Clock*>(event));
  }
  bool queryStream(const Stream& stream) const override {
    Lock lock(state.mutex);
    return query(state.streams[number_of(stream)]);
  }
  static bool query(const Clock& clock) { return has_finished(clock) && (observe(clock), true); }

  void synchronizeEvent(void* event) const override {
    report("quiet sync", "Event.synchronize");
    Lock lock(state.mutex);
    if (event) await(lock, *static_cast<Clock*>(event));
  }
  void synchronizeStream(const Stream& stream) const override {
    report("sync", "Stream.synchronize");
    Lock lock(state.mutex);
    await(lock, state.streams[number_of(stream)]);
  }
  void synchronizeDevice(DeviceIndex index) const override {
    report("quiet sync", "torch.cuda.synchronize");
    Lock lock(state.mutex);
    Clock all;
    for (auto [stream, owner] : state.gpu_of_stream)
      if (owner == index_of(gpu(index))) all.join(state.streams[stream]);
    await(lock, all);
  }
};
inline Runtime* runtime = new Runtime;

// Like CUDA's, its state is a seed and an offset. Each kernel seeds a CPU generator from them.
struct Generator final : c10::GeneratorImpl {
  uint64_t words[2] = {c10::default_rng_seed_val, 0};

  Generator(Device device) : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  uint64_t next_seed() {
    uint64_t mixed = (words[0] + 1) * 0x9E3779B97F4A7C15 ^ (words[1] += 4) * 0xD1B54A32D192ED03;
    return mixed ^ mixed >> 32;
  }
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  uint64_t current_seed() const override { return words[0]; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return words[0];
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof words, "RNG state is wrong size");
    memcpy(words, bytes.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof words}, c10::kByte);
    memcpy(bytes.data_ptr(), words, sizeof words);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device());
    memcpy(twin->words, words, sizeof words);
    return twin;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return gpu_count; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return gpu_count; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return gpu_count; }
  int getNumGPUs() const override { return gpu_count; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_memory; }
  bool isPinnedPtr(const void* data) const override {
    Lock lock(state.mutex);
    return is_pinned(data);
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[index_of(gpu(index))];
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(gpu(index));
  }
};

}  // namespace simulation
