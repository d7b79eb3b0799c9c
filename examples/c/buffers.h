// bfloat16 tensors on the first GPU if there is one, else on the CPU. Any error ends the program.
#ifndef EXAMPLE_BUFFERS_H
#define EXAMPLE_BUFFERS_H

#include <dlpack.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static DLDevice device = {kDLCPU, 0};
static void* stream = NULL;

static void stop(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

#ifdef WITH_CUDA
static void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) stop(cudaGetErrorString(error));
}
#endif

static void open_device(void) {
#ifdef WITH_CUDA
  int count = 0;
  cudaStream_t made = NULL;
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return;
  check_cuda(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
  device.device_type = kDLCUDA;
  stream = made;
#endif
}

static void* allocate(size_t bytes) {
  void* memory = NULL;
  if (bytes == 0) return NULL;
#ifdef WITH_CUDA
  if (device.device_type == kDLCUDA) {
    check_cuda(cudaMalloc(&memory, bytes));
    return memory;
  }
#endif
  memory = malloc(bytes);
  if (memory == NULL) stop("out of memory");
  return memory;
}

static void release(void* memory) {
#ifdef WITH_CUDA
  if (device.device_type == kDLCUDA) {
    check_cuda(cudaFree(memory));
    return;
  }
#endif
  free(memory);
}

/// Waits for the work on the stream.
static void copy(void* to, const void* from, size_t bytes) {
#ifdef WITH_CUDA
  if (device.device_type == kDLCUDA) {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
    check_cuda(cudaStreamSynchronize(stream));
    return;
  }
#endif
  memcpy(to, from, bytes);
}

static float to_float(uint16_t value) {
  const uint32_t bits = (uint32_t)value << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

/// Fills `values` from [-1, 1), and gives a copy of them on the device.
static void* random_buffer(uint16_t* values, size_t count) {
  void* memory = allocate(count * sizeof *values);
  for (size_t i = 0; i < count; ++i) {
    const float value = (float)(rand() % 256) / 128 - 1;
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    values[i] = (uint16_t)(bits >> 16);
  }
  copy(memory, values, count * sizeof *values);
  return memory;
}

/// Null strides are row-major.
static DLTensor view(void* data, int ndim, int64_t* shape, int64_t* strides) {
  const DLTensor tensor = {data, device, ndim, {kDLBfloat, 16, 1}, shape, strides, 0};
  return tensor;
}

#endif
