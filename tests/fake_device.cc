// A pluggable device, "FAKE", that keeps its tensors in host memory. As a GPU does, it becomes the
// default device, holds the variables, and has an allocator with a limit and statistics. It has
// kernels only to update variables, so soft placement leaves the arithmetic to the CPU.

#include <cstdlib>
#include <cstring>

#include "tensorflow/c/experimental/stream_executor/stream_executor.h"
#include "tensorflow/c/tf_tensor.h"

// From kernels.h and kernels_experimental.h, which take many seconds to compile.
extern "C" {
struct TF_KernelBuilder;
struct TF_OpKernelContext;
using Compute = void(void*, TF_OpKernelContext*);
using CopyTensor = void(TF_OpKernelContext*, TF_Tensor*, TF_Tensor*);
using UpdateTensor = void(TF_OpKernelContext*, TF_Tensor*, TF_Tensor*, int);
TF_KernelBuilder* TF_NewKernelBuilder(const char*, const char*, void*, Compute*, void*);
void TF_KernelBuilder_HostMemory(TF_KernelBuilder*, const char*);
void TF_RegisterKernelBuilder(const char*, TF_KernelBuilder*, TF_Status*);
void TF_AssignUpdateVariable(TF_OpKernelContext*, int variable_input, int value_input, int op,
                             int is_variant, CopyTensor*, UpdateTensor*, TF_Status*);
}

namespace {

constexpr char kType[] = "FAKE";
constexpr int64_t kMemoryBytes = int64_t{1} << 30;
constexpr uint64_t kAlignment = 256;

// Each converts to a callback of any signature. All work is done at once, so most have none to do.
const auto kDoNothing = [](auto...) {};
const auto kSucceed = [](auto...) -> TF_Bool { return true; };

void* Allocate(const SP_Device*, uint64_t size) {
  return std::aligned_alloc(kAlignment, size + kAlignment - size % kAlignment);
}

void* Address(void* host) { return host; }
const void* Address(const void* host) { return host; }
void* Address(SP_DeviceMemoryBase* memory) { return memory->opaque; }
const void* Address(const SP_DeviceMemoryBase* memory) { return memory->opaque; }

const auto kCopy = [](const SP_Device*, auto to, auto from, uint64_t size, TF_Status*) {
  std::memcpy(Address(to), Address(from), size);
};
const auto kCopyOnStream = [](const SP_Device* device, SP_Stream, auto to, auto from,
                              uint64_t size, TF_Status* status) {
  kCopy(device, to, from, size, status);
};

void DescribeMemory(SP_StreamExecutor& executor) {
  executor.allocate = [](const SP_Device* device, uint64_t size, int64_t, auto* memory) {
    memory->struct_size = SP_DEVICE_MEMORY_BASE_STRUCT_SIZE;
    memory->opaque = Allocate(device, size);
    memory->size = size;
  };
  executor.deallocate = [](const SP_Device*, auto* memory) { std::free(memory->opaque); };
  executor.host_memory_allocate = Allocate;
  executor.host_memory_deallocate = [](const SP_Device*, void* host) { std::free(host); };
  executor.get_allocator_stats = [](auto...) -> TF_Bool { return false; };
  executor.device_memory_usage = [](const SP_Device*, int64_t* free, int64_t* total) -> TF_Bool {
    *free = kMemoryBytes;
    *total = kMemoryBytes;
    return true;
  };
  executor.memcpy_dtoh = kCopyOnStream;
  executor.memcpy_htod = kCopyOnStream;
  executor.memcpy_dtod = kCopyOnStream;
  executor.sync_memcpy_dtoh = kCopy;
  executor.sync_memcpy_htod = kCopy;
  executor.sync_memcpy_dtod = kCopy;
  executor.mem_zero = kDoNothing;
  executor.memset = kDoNothing;
  executor.memset32 = kDoNothing;
}

void DescribeStreams(SP_StreamExecutor& executor) {
  executor.create_stream = [](const SP_Device*, SP_Stream* stream, TF_Status*) {
    *stream = reinterpret_cast<SP_Stream>(new char);
  };
  executor.destroy_stream = kDoNothing;
  executor.create_stream_dependency = kDoNothing;
  executor.get_stream_status = kDoNothing;
  executor.create_event = [](const SP_Device*, SP_Event* event, TF_Status*) {
    static char the_event;
    *event = reinterpret_cast<SP_Event>(&the_event);
  };
  executor.destroy_event = kDoNothing;
  executor.get_event_status = [](auto...) { return SE_EVENT_COMPLETE; };
  executor.record_event = kDoNothing;
  executor.wait_for_event = kDoNothing;
  executor.create_timer = kDoNothing;
  executor.destroy_timer = kDoNothing;
  executor.start_timer = kDoNothing;
  executor.stop_timer = kDoNothing;
  executor.block_host_for_event = kDoNothing;
  executor.block_host_until_done = kDoNothing;
  executor.synchronize_all_activity = kDoNothing;
  executor.host_callback = [](const SP_Device*, SP_Stream, auto callback, void* argument) {
    TF_Status* status = TF_NewStatus();
    callback(argument, status);
    TF_DeleteStatus(status);
    return kSucceed();
  };
}

template <typename Number>
void AddElements(TF_Tensor* variable, TF_Tensor* change, int sign) {
  auto* values = static_cast<Number*>(TF_TensorData(variable));
  auto* changes = static_cast<Number*>(TF_TensorData(change));
  for (int64_t i = 0; i < TF_TensorElementCount(variable); ++i) {
    values[i] += sign * changes[i];
  }
}

void Add(TF_OpKernelContext*, TF_Tensor* variable, TF_Tensor* change, int sign) {
  switch (TF_TensorType(variable)) {
    case TF_FLOAT:
      AddElements<float>(variable, change, sign);
      break;
    case TF_INT64:
      AddElements<int64_t>(variable, change, sign);
      break;
    default:
      std::abort();
  }
  TF_DeleteTensor(variable);
  TF_DeleteTensor(change);
}

void Duplicate(TF_OpKernelContext*, TF_Tensor* source, TF_Tensor* target) {
  std::memcpy(TF_TensorData(target), TF_TensorData(source), TF_TensorByteSize(source));
  TF_DeleteTensor(source);
  TF_DeleteTensor(target);
}

template <int kSign>
void RegisterUpdate(const char* op) {
  Compute* compute = [](void*, TF_OpKernelContext* context) {
    TF_Status* status = TF_NewStatus();
    TF_AssignUpdateVariable(context, 0, 1, kSign, false, Duplicate, Add, status);
    TF_DeleteStatus(status);
  };
  TF_KernelBuilder* builder = TF_NewKernelBuilder(op, kType, nullptr, compute, nullptr);
  TF_KernelBuilder_HostMemory(builder, "resource");
  TF_Status* status = TF_NewStatus();
  TF_RegisterKernelBuilder(op, builder, status);
  TF_DeleteStatus(status);
}

}  // namespace

extern "C" void SE_InitPlugin(SE_PlatformRegistrationParams* registration, TF_Status*) {
  SP_Platform& platform = *registration->platform;
  platform.name = "FAKE_PLATFORM";
  platform.type = kType;
  platform.use_bfc_allocator = true;
  platform.force_memory_growth = true;

  SP_PlatformFns& functions = *registration->platform_fns;
  functions.get_device_count = [](const SP_Platform*, int* count, TF_Status*) { *count = 1; };
  functions.create_device = [](const SP_Platform*, auto* request, TF_Status*) {
    request->device->ordinal = request->ordinal;
  };
  functions.destroy_device = kDoNothing;
  functions.create_device_fns = kDoNothing;
  functions.destroy_device_fns = kDoNothing;
  functions.create_stream_executor = [](const SP_Platform*, auto* request, TF_Status*) {
    DescribeMemory(*request->stream_executor);
    DescribeStreams(*request->stream_executor);
  };
  functions.destroy_stream_executor = kDoNothing;
  functions.create_timer_fns = [](const SP_Platform*, SP_TimerFns* timer, TF_Status*) {
    timer->nanoseconds = [](SP_Timer) -> uint64_t { return 0; };
  };
  functions.destroy_timer_fns = kDoNothing;
  registration->destroy_platform = kDoNothing;
  registration->destroy_platform_fns = kDoNothing;
}

extern "C" void TF_InitKernel() {
  RegisterUpdate<1>("AssignAddVariableOp");
  RegisterUpdate<-1>("AssignSubVariableOp");
}
