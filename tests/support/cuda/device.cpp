// "cuda" devices in host memory, for a torch built without CUDA. Every operator runs its CPU kernel
// on the device's memory, so values are real, and autograd uses its real thread for each device.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "runtime.h"

namespace simulation {

using at::Tensor, c10::DispatchKey, c10::DispatchKeySet, c10::IValue, std::optional;
using Names = std::set<std::string_view>;

// The host must read their result, or its size, before it can go on.
const Names SYNCHRONIZING = {"_local_scalar_dense",
                             "equal",
                             "nonzero",
                             "masked_select",
                             "bincount",
                             "_unique",
                             "_unique2",
                             "unique_dim",
                             "unique_consecutive",
                             "unique_dim_consecutive"};
const Names INDEXING = {"index", "_index_put_impl_"};
const Names METADATA = {"set_", "resize_", "is_set_to"};

// ---- Tensors ----

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, device_memory, DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device> device, optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(
      size, stride, device_memory, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

char* start(const Tensor& tensor) { return (char*)tensor.const_data_ptr(); }

size_t extent(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

// A CPU tensor over the same memory. If a kernel grows it, it moves to memory of its own.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::Storage storage({}, extent(tensor), c10::DataPtr(start(tensor), Device(c10::kCPU)),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// One piece of work on a GPU's current stream.
struct Kernel {
  const char* name;
  Launch launch;

  Kernel(const char* name, int index) : name(name) {
    Lock lock(state.mutex);
    launch = launch_on(current_stream(index));
  }
  void uses(const Tensor& tensor, bool writes) const {
    Block* block = DeviceMemory::block_of(tensor.storage().data_ptr());
    if (!block || !tensor.numel()) return;
    Use use{start(tensor), start(tensor) + extent(tensor), writes, launch, name};
    Lock lock(state.mutex);
    wait_until(lock, [&] { return is_ready(*block, use); });
    add_use(*block, use);
  }
  Tensor result(const Tensor& values, int index) const {
    Tensor tensor =
        empty_strided(values.sizes(), values.strides(), values.scalar_type(), {}, gpu(index), {});
    uses(tensor, true);
    memcpy(start(tensor), start(values), extent(values));
    return tensor;
  }
};

void synchronize(int index, const char* kind, const char* what) {
  report(kind, what);
  Lock lock(state.mutex);
  await(lock, state.streams[current_stream(index)]);
}

// ---- Copies ----

void order(int first, int second) {
  Lock lock(state.mutex);
  state.streams[current_stream(second)].join(state.streams[current_stream(first)]);
}

// As in torch, it runs on the source's stream, with a barrier each way with the target's.
void copy_on_device(const Tensor& to, const Tensor& from) {
  int source = from.get_device(), target = to.get_device();
  if (source != target) report("peer copy", "copy_");
  order(target, source);
  Kernel kernel("copy_", source);
  kernel.uses(from, false);
  kernel.uses(to, true);
  on_host(to).copy_(on_host(from));
  order(source, target);
}

// Pinned memory holds poison until the host has waited for the copy into it.
void copy_to_host(const Tensor& to, const Tensor& from, bool is_async) {
  Kernel kernel("a copy to the host", from.get_device());
  kernel.uses(from, false);
  to.copy_(on_host(from));
  if (!is_async) return;
  Lock lock(state.mutex);
  state.transfers.push_back({start(to), {start(to), start(to) + to.nbytes()}, true, kernel.launch});
  memset(start(to), POISON, to.nbytes());
}

void copy_to_device(const Tensor& to, const Tensor& from, bool is_async) {
  Kernel kernel("a copy from the host", to.get_device());
  kernel.uses(to, true);
  Tensor source = from;
  if (is_async) {
    source = from.clone();
    Lock lock(state.mutex);
    char *begin = start(from), *end = begin + from.nbytes();
    for (const Transfer& old : state.transfers) {
      char *first = std::max(begin, old.pinned),
           *last = std::min(end, old.pinned + old.bytes.size());
      if (first >= last) continue;
      const char* bytes = old.bytes.data() + (first - old.pinned);
      if (old.to_host && state.streams[kernel.launch.stream].covers(old.launch))
        memcpy(start(source) + (first - begin), bytes, last - first);  // The stream can see it.
      TORCH_CHECK(old.to_host || !memcmp(first, bytes, last - first),
                  "Missing wait: the host changed pinned memory that a copy may still be reading.");
    }
    std::erase_if(state.transfers, [&](const Transfer& old) {
      return !old.to_host && old.pinned == begin && old.launch.stream == kernel.launch.stream;
    });
    state.transfers.push_back({begin, {begin, end}, false, kernel.launch});
  }
  on_host(to).copy_(source);
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  if (to.is_cuda() && from.is_cuda()) return copy_on_device(to, from), to;
  const Tensor &host = to.is_cuda() ? from : to, &device = to.is_cuda() ? to : from;
  bool is_async =
      non_blocking && host.is_non_overlapping_and_dense() && Hooks().isPinnedPtr(start(host));
  const char* what = to.is_cuda() ? "copy to the device" : "copy to the host";
  if (!non_blocking) synchronize(device.get_device(), "sync", what);
  // CUDA stages pageable memory on its way to the device, but must wait to write into it.
  else if (!is_async && !to.is_cuda())
    synchronize(device.get_device(), "quiet sync", what);
  (to.is_cuda() ? copy_to_device : copy_to_host)(to, from, is_async);
  return to;
}

// ---- Every other operator ----

template <class Function>
IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, function));
  return mapped;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// The GPU that a call runs on. Its tensors must be there, except CPU scalars and indices.
int find_gpu(const c10::FunctionSchema& schema, std::string_view name, const IValue* arguments) {
  optional<Device> seen;
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    const c10::Argument& formal = schema.arguments()[i];
    if (arguments[i].isDevice()) seen = gpu(index_of(arguments[i].toDevice()));
    map_tensors(arguments[i], [&](const Tensor& tensor) {
      bool is_scalar = !tensor.dim() && !arguments[i].isList() && !is_written(formal);
      bool is_index = INDEXING.count(name) && formal.name() == "indices";
      if (tensor.is_cpu() && (is_scalar || is_index)) return tensor;
      TORCH_CHECK(
          !seen || *seen == tensor.device(), "Expected all tensors to be on the same device",
          ", but found at least two devices, ", *seen, " and ", tensor.device(), "! (", name, ")");
      seen = tensor.device();
      return tensor;
    });
  }
  TORCH_CHECK(seen && seen->is_cuda(), "Expected all tensors to be on the same device (", name,
              ")");
  return seen->index();
}

bool synchronizes(const c10::FunctionSchema& schema, std::string_view name,
                  const IValue* arguments) {
  if (name == "repeat_interleave") return arguments[1].isNone();
  if (!INDEXING.count(name)) return SYNCHRONIZING.count(name);
  bool found = false;  // A mask becomes indices through `nonzero`, and CPU indices are copied.
  bool fills = name != "index" && arguments[2].toTensor().is_cpu() && !arguments[3].toBool();
  map_tensors(arguments[1], [&](const Tensor& index) {
    found |= index.is_cpu() || (index.scalar_type() == at::kBool && !fills);
    return index;
  });
  return found;
}

IValue host_generator(const IValue& given, int index) {
  at::Generator generator = given.isNone() ? default_generators[index] : given.toGenerator();
  TORCH_CHECK(generator.device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");
  return at::detail::createCPUGenerator(generator.get<Generator>()->next_seed());
}

// Only CUDA's softmax takes float16 and gives float32. Returns the dtype to cast the result to.
optional<at::ScalarType> widen_softmax(std::string_view name, IValue* arguments) {
  if ((name == "_softmax" || name == "_log_softmax") && arguments[2].toBool()) {
    arguments[0] = arguments[0].toTensor().to(at::kFloat);
    arguments[2] = false;
  }
  if (name != "_softmax_backward_data" && name != "_log_softmax_backward_data") return {};
  return std::exchange(arguments[3], arguments[0].toTensor().scalar_type()).toScalarType();
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const char* label = schema.name().c_str() + schema.name().find("::") + 2;
  std::string_view name = label;
  IValue* arguments = &*(stack->end() - schema.arguments().size());
  bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() &&
                 !is_written(schema.returns()[0]);
  if (is_view || METADATA.count(name)) {
    c10::DeviceGuard guard(arguments[0].toTensor().device());
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  int index = find_gpu(schema, name, arguments);
  if (synchronizes(schema, name, arguments)) synchronize(index, "sync", label);
  Kernel kernel(label, index);
  std::vector<std::pair<Tensor, Tensor>> views;  // Each tensor on the device, and its view.
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    const c10::Argument& formal = schema.arguments()[i];
    if (formal.name() == "generator") arguments[i] = host_generator(arguments[i], index);
    if (arguments[i].isDevice()) arguments[i] = Device(c10::kCPU);
    arguments[i] = map_tensors(arguments[i], [&](const Tensor& tensor) {
      if (!tensor.is_cuda()) return tensor;
      kernel.uses(tensor, is_written(formal));
      for (auto& [known, view] : views)
        if (known.is_same(tensor)) return view;
      return views.emplace_back(tensor, on_host(tensor)).second;
    });
  }

  c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset |
                                           c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  optional<at::ScalarType> narrow = widen_softmax(name, arguments);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);

  for (auto& [tensor, view] : views)
    if (view.sizes() != tensor.sizes()) {  // An `out=` that the kernel has resized.
      Tensor values = view.clone();
      kernel.uses(tensor.resize_(values.sizes()), true);
      on_host(tensor).copy_(values);
    }
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); result++)
    *result = map_tensors(*result, [&](const Tensor& values) {
      for (auto& [tensor, view] : views)
        if (view.is_same(values)) return tensor;
      TORCH_CHECK_NOT_IMPLEMENTED(values.layout() == at::kStrided,
                                  name, " gives a layout that is not simulated.");
      return kernel.result(narrow ? values.to(*narrow) : values, index);
    });
}

void record_stream(Tensor& tensor, Stream stream) {
  runtime->recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

void register_kernels() {
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy_);
  library.impl("record_stream", record_stream);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA))
      continue;
    // A convolution chooses its kernel by the device, and so must see the CPU.
    bool chooses = name.name == "aten::convolution" || name.name == "aten::convolution_backward";
    if (chooses || op->hasKernelForDispatchKey(DispatchKey::CPU))
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

// ---- For Python ----

extern "C" void install(int gpus, decltype(listener) function) {
  gpu_count = gpus;
  listener = function;
  for (int index = 0; index < MAX_GPUS; index++) state.gpu_of_stream[index] = index;
  // Importing torch has already made the hooks of a build without CUDA, and torch keeps them for
  // good. Ours have no more fields than those, so they can take their place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::registerDeviceGuard(c10::kCUDA, runtime);
  c10::SetAllocator(c10::kCUDA, device_memory);
  register_kernels();
}

extern "C" Usage* usage_of(int index) { return &usage[index]; }

extern "C" void set_default_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// Give a storage new memory, on the current stream. FSDP frees and refills weights in this way.
extern "C" void resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr data = device_memory->allocate(size);
  if (size && storage->nbytes())
    memcpy(data.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

// Put a collective on `stream`, which reads the first `reads` tensors and writes the others.
// Returns its tick; or 0 if it races, and then `error` says with what.
extern "C" long start_collective(int stream, c10::TensorImpl** tensors, int reads, int count,
                                 char* error, int room) {
  // Taking or dropping a reference to a tensor may need the GIL, so neither is done under the lock.
  using Reference = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::vector<Tensor> held;
  for (int i = 0; i < count; i++) held.emplace_back(Reference::reclaim_copy(tensors[i]));
  Lock lock(state.mutex);
  Launch launch = launch_on(stream);
  try {
    for (int i = 0; i < count; i++) {
      const Tensor& tensor = held[i];
      Block* block = DeviceMemory::block_of(tensor.storage().data_ptr());
      if (!block || !tensor.numel()) continue;
      add_use(*block,
              {start(tensor), start(tensor) + extent(tensor), i >= reads, launch, "a collective"});
      block->recorded.insert(stream);  // NCCL's process group keeps a collective's tensors alive.
    }
  } catch (const c10::Error& race) {
    snprintf(error, room, "%s", race.what_without_backtrace());
    return 0;
  }
  state.unfinished.insert(launch);
  return launch.tick;
}

// Block until the collectives that `event` comes after have ended. The host learns nothing by it.
extern "C" void await_collectives(void* event) {
  Lock lock(state.mutex);
  wait_until(lock, [&] { return has_finished(*static_cast<Clock*>(event)); });
}

extern "C" void finish_collective(int stream, long tick) {
  Lock lock(state.mutex);
  state.unfinished.erase({stream, tick});
  state.finished.notify_all();
}

}  // namespace simulation
