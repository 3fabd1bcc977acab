// The handler that XLA calls. It uses the C interface, since the C++ one takes seconds to compile.
#include "kernels.h"
#include "xla/ffi/api/c_api.h"

namespace {

constexpr Index kMostBuffers = 256;

void schedule(void* context, void (*task)(void*), void* data) {
  auto* frame = (XLA_FFI_CallFrame*)context;
  XLA_FFI_ThreadPool_Schedule_Args args = {};
  args.struct_size = XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE;
  args.ctx = frame->ctx, args.task = task, args.data = data;
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_Schedule(&args)) {
    XLA_FFI_Error_Destroy_Args end = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    frame->api->XLA_FFI_Error_Destroy(&end);
    task(data);
  }
}

// XLA has no pool if it was told to use one thread.
Index count_threads(XLA_FFI_CallFrame* frame) {
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args = {};
  args.struct_size = XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE;
  args.ctx = frame->ctx, args.num_threads = &threads;
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) {
    XLA_FFI_Error_Destroy_Args end = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    frame->api->XLA_FFI_Error_Destroy(&end);
  }
  return most(threads, 1);
}

void addresses(void** buffers, Index count, char** found) {
  for (Index i = 0; i < count; i++) found[i] = (char*)((XLA_FFI_Buffer*)buffers[i])->data;
}

}  // namespace

EXPORTED XLA_FFI_Error* torch2xla_kernel(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* about = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    about->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                          XLA_FFI_API_MINOR};
    about->traits = 0, about->state_type_id = XLA_FFI_UNKNOWN_TYPE_ID;
    return nullptr;
  }
  char *inputs[kMostBuffers], *outputs[kMostBuffers];
  addresses(frame->args.args, frame->args.size, inputs);
  addresses(frame->rets.rets, frame->rets.size, outputs);
  // The attributes come sorted by name, and "numbers" is the first.
  auto* numbers = (const int64_t*)((XLA_FFI_Array*)frame->attrs.attrs[0])->data;
  Call call(numbers, inputs, outputs, {count_threads(frame), frame, schedule});
  try {
    kKernels[call.number()](call);
    return nullptr;
  } catch (const std::bad_alloc&) {
    XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                      "A kernel of torch2xla ran out of memory.",
                                      XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return frame->api->XLA_FFI_Error_Create(&args);
  }
}
