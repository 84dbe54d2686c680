/* The CUDA runtime and driver calls that PyTorch makes. Device memory is untouched address
 * space, charged to the ledger; copies are real; kernels are never run. */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "blocks.h"
#include "graphs.h"
#include "launches.h"
#include "ledger.h"

/* PyTorch's builds have no kernels for older cards. */
#define OLDEST_CAPABILITY (CUDART_VERSION >= 13000 ? 75 : 50)

#define PAGE 4096ul
#define ON_THE_HOST -1 /* This is the device of pinned host memory that the cards can address. */

typedef struct { void *address; size_t bytes; int device; } Allocation;
typedef struct { uint64_t used, peak, reserved, reserved_peak; } Pool;

enum { REFUSES, MAPS, MAPS_ELSEWHERE, LOSES_COPIES }; /* These are the values of SIMGPU_HOST_MAPPING. */

static int visible[MAX_CARDS], visible_count, has_context[MAX_CARDS];
static __thread int current;
static __thread cudaError_t last_error;
static cudaStream_t capturing;
static unsigned long long capture_id;
static int driver_pid, capture_broken;
static cudaError_t sticky_error;
static __thread enum cudaStreamCaptureMode thread_mode;
static void *allocations;
static Pool pools[MAX_CARDS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static cudaError_t fail(cudaError_t code) { return last_error = code; }
static void *new_handle(void) { return calloc(1, 64); }

/* After a kernel's fault the context is dead, and every call that needs it returns that fault. */
static cudaError_t dead_context(void) {
  cudaError_t code = setting("SIMGPU_STICKY_ERROR", sticky_error);
  return code ? fail(code) : 0;
}

void trip_assert(void) { sticky_error = cudaErrorAssert; }

int is_captured(void *stream) { return stream && stream == capturing; }

static cudaError_t unsafe_in_capture(void) {
  if (!capturing || thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  capture_broken = 1;
  return fail(cudaErrorStreamCaptureUnsupported);
}

static void read_visible_devices(void) {
  driver_pid = getpid();
  const char *mask = getenv("CUDA_VISIBLE_DEVICES");
  int cards = card_count(), reversed = setting("SIMGPU_REVERSE_ORDER", 0);
  const char *order = getenv("CUDA_DEVICE_ORDER");
  if (order && !strcmp(order, "PCI_BUS_ID")) reversed = 0;
  for (; !mask && visible_count < cards; visible_count++)
    visible[visible_count] = reversed ? cards - 1 - visible_count : visible_count;
  for (const char *at = mask; at && visible_count < MAX_CARDS; at = strchr(at, ','), at += !!at) {
    int card = -1;
    if (sscanf(at, "%*3[GPUMI]-51a00000-0000-0000-0000-%x", &card) != 1 && sscanf(at, "%d", &card) == 1)
      card = reversed ? cards - 1 - card : card;
    if (card < 0 || card >= cards) break;
    visible[visible_count++] = card;
  }
  if (setting("SIMGPU_MIG", 0) && visible_count) visible_count = 1; /* one instance to a process */
}

static int device_count(void) { /* the mask is read once, as the real driver reads it */
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_visible_devices);
  return visible_count;
}

static cudaError_t open_context(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  if (driver_pid != getpid()) return fail(cudaErrorInitializationError);
  if (dead_context()) return last_error;
  pthread_mutex_lock(&lock);
  if (!has_context[device])
    has_context[device] = charge(visible[device], setting("SIMGPU_CONTEXT_MIB", 300) * MIB);
  pthread_mutex_unlock(&lock);
  return has_context[device] ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaGetLastError(void) { cudaError_t e = last_error; last_error = 0; return e; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaDriverGetVersion(int *out) { *out = setting("SIMGPU_DRIVER", 13000); return 0; }
cudaError_t cudaGetDevice(int *out) { *out = current; return 0; }
cudaError_t cudaDeviceSynchronize(void) { return unsafe_in_capture() ? last_error : open_context(current); }
cudaError_t cudaDeviceCanAccessPeer(int *out, int a, int b) { *out = 0; return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0; *high = -3; return 0; }

cudaError_t cudaGetDeviceCount(int *out) {
  if (setting("SIMGPU_DRIVER", 13000) / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
  return (*out = device_count()) ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaSetDevice(int device) {
  int is_open = device >= 0 && device < device_count() && has_context[device] && driver_pid == getpid();
  cudaError_t code = is_open ? 0 : open_context(device); /* It succeeds on a dead context too. */
  if (!code) current = device;
  return code;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  *out = (struct cudaDeviceProp){
      .uuid.bytes = {0x51, 0xa0, [15] = visible[device]},
      .totalGlobalMem = card_total(visible[device]) - card_reserved(),
      .major = capability() / 10, .minor = capability() % 10,
      .pciBusID = visible[device] + 1, .multiProcessorCount = 82, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1536,
      .maxBlocksPerMultiProcessor = 16, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535}, .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 101376, .sharedMemPerMultiprocessor = 102400,
      .l2CacheSize = 6 * MIB, .unifiedAddressing = 1, .integrated = setting("SIMGPU_UNIFIED", 0)};
  snprintf(out->name, sizeof out->name, "%s", text_setting("SIMGPU_NAME", "Simulated GPU"));
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr what, int device) {
  switch (what) {
    case cudaDevAttrComputeCapabilityMajor: *out = capability() / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *out = capability() % 10; break;
    case cudaDevAttrMultiProcessorCount: *out = 82; break;
    case cudaDevAttrMaxGridDimX: *out = 2147483647; break;
    default: *out = 49152;
  }
  return 0;
}

/* Memory */

/* Ranges that overlap compare equal, so a range of one byte finds the allocation around it. */
static int by_address(const void *a, const void *b) {
  const Allocation *x = a, *y = b;
  if ((char *)x->address + x->bytes <= (char *)y->address) return -1;
  return (char *)y->address + y->bytes <= (char *)x->address;
}

int is_device_address(const void *address) {
  pthread_mutex_lock(&lock);
  int found = tfind(&(Allocation){(void *)address, 1}, &allocations, by_address) != NULL;
  pthread_mutex_unlock(&lock);
  return found;
}

/* A real card reports the fault at the next synchronisation, and at every call after that. */
int touch(const void *address) {
  if (!sticky_error && (!is_device_address(address) || is_in_a_freed_block(address))) sticky_error = cudaErrorIllegalAddress;
  return dead_context();
}

static void remember_on(int device, void *address, size_t bytes) {
  Allocation *made = malloc(sizeof *made);
  *made = (Allocation){address, bytes, device};
  pthread_mutex_lock(&lock);
  tsearch(made, &allocations, by_address);
  pthread_mutex_unlock(&lock);
  forget_freed_blocks(address, bytes);
}

static void remember(void *address, size_t bytes) { remember_on(current, address, bytes); }

static int is_on_the_host(const void *address) {
  pthread_mutex_lock(&lock);
  Allocation **found = tfind(&(Allocation){(void *)address, 1}, &allocations, by_address);
  int on_the_host = found && (*found)->device == ON_THE_HOST;
  pthread_mutex_unlock(&lock);
  return on_the_host;
}

static Allocation *forget(void *address) {
  pthread_mutex_lock(&lock);
  Allocation **found = tfind(&(Allocation){address, 1}, &allocations, by_address);
  Allocation *gone = found && (*found)->address == address ? *found : NULL;
  if (gone) tdelete(gone, &allocations, by_address);
  pthread_mutex_unlock(&lock);
  return gone;
}

static void *reserve(size_t bytes) {
  char *at = mmap(NULL, bytes + 2 * MIB, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (at == MAP_FAILED) return NULL;
  size_t skipped = -(uintptr_t)at % (2 * MIB);
  if (skipped) munmap(at, skipped);
  munmap(at + skipped + bytes, 2 * MIB - skipped);
  return at + skipped;
}

cudaError_t cudaMalloc(void **out, size_t bytes) {
  if (open_context(current)) return last_error;
  bytes = (bytes + 2 * MIB - 1) / (2 * MIB) * (2 * MIB);
  if (bytes > INT64_MAX || !charge(visible[current], bytes))
    return fail(cudaErrorMemoryAllocation);
  if (!(*out = reserve(bytes))) { /* device memory counts against RLIMIT_AS on a real machine too */
    charge(visible[current], -bytes);
    return fail(cudaErrorMemoryAllocation);
  }
  remember(*out, bytes);
  return 0;
}

cudaError_t cudaFree(void *address) {
  if (!address) return open_context(current);
  if (dead_context() || unsafe_in_capture()) return last_error;
  Allocation *gone = forget(address);
  if (!gone) return fail(cudaErrorInvalidValue);
  graphs_lose(address, gone->bytes);
  munmap(address, gone->bytes);
  charge(visible[gone->device], -gone->bytes);
  free(gone);
  return 0;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
  if (open_context(current)) return last_error;
  *total = card_total(visible[current]) - card_reserved();
  *free_bytes = card_free(visible[current]);
  return 0;
}

/* Managed memory is the host's to read and write, and kernels may use it too. It costs the card nothing. */
cudaError_t cudaMallocManaged(void **out, size_t bytes, unsigned flags) {
  if (open_context(current)) return last_error;
  if (!(*out = reserve(bytes))) return fail(cudaErrorMemoryAllocation);
  remember(*out, bytes);
  return 0;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaMemPrefetchAsync(const void *address, size_t bytes, struct cudaMemLocation to, unsigned flags, cudaStream_t s) {
#else
cudaError_t cudaMemPrefetchAsync(const void *address, size_t bytes, int device, cudaStream_t s) {
#endif
  return is_device_address(address) ? dead_context() : fail(cudaErrorInvalidValue);
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
  if (bytes && touch(to)) return last_error;
  size_t pages = value || (uintptr_t)to % 4096 ? 0 : bytes & ~4095ul;
  if (pages) madvise(to, pages, MADV_DONTNEED); /* zeroes, without using host memory */
  memset((char *)to + pages, value, bytes - pages);
  return 0;
}

static void write_zeros(char *to, size_t bytes) {
  size_t head = -(uintptr_t)to % PAGE;
  if (head > bytes) head = bytes;
  size_t pages = (bytes - head) / PAGE * PAGE;
  memset(to, 0, head);
  if (pages) madvise(to + head, pages, MADV_DONTNEED);
  memset(to + head + pages, 0, bytes - head - pages);
}

/* Most of a simulated tensor was never written. Copying only what was keeps it out of real RAM. */
static void copy_written_pages(char *to, const char *from, size_t bytes) {
  size_t offset = (uintptr_t)from % PAGE, pages = (offset + bytes + PAGE - 1) / PAGE;
  unsigned char *is_written = malloc(pages);
  if (mincore((void *)(from - offset), offset + bytes, is_written)) memset(is_written, 1, pages);
  for (size_t first = 0, after = 0; first < pages; first = after) {
    while (after < pages && (is_written[after] & 1) == (is_written[first] & 1)) after++;
    size_t start = first ? first * PAGE - offset : 0, end = after < pages ? after * PAGE - offset : bytes;
    if (is_written[first] & 1) memcpy(to + start, from + start, end - start);
    else write_zeros(to + start, end - start);
  }
  free(is_written);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind kind) {
  int from_card = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  int to_card = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  if (dead_context()) return last_error;
  if (n && ((from_card && touch(from)) || (to_card && touch(to)))) return last_error;
  if (kind == cudaMemcpyDeviceToHost && n <= 8) memset(to, 0, n); /* a scalar: no kernel made it */
  else if (kind == cudaMemcpyDeviceToDevice && (is_on_the_host(to) || is_on_the_host(from))) {
    if (setting("SIMGPU_HOST_MAPPING", MAPS) != LOSES_COPIES) copy_written_pages(to, from, n);
  } else if (kind != cudaMemcpyDeviceToDevice || n <= 64 * MIB) memmove(to, from, n);
  return 0;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t n, cudaStream_t s) {
  if (is_captured(s)) graph_uses(to);
  return cudaMemset(to, value, n);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind kind, cudaStream_t s) {
  if (is_captured(s)) graph_uses(to), graph_uses(from);
  return cudaMemcpy(to, from, n, kind);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int a, const void *from, int b, size_t n, cudaStream_t s) { return cudaMemcpy(to, from, n, cudaMemcpyDeviceToDevice); }
cudaError_t cudaHostAlloc(void **out, size_t bytes, unsigned flags) {
  if (dead_context()) return last_error;
  return posix_memalign(out, 4096, bytes) ? fail(cudaErrorMemoryAllocation) : 0;
}

cudaError_t cudaFreeHost(void *address) { free(address); return 0; }
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *p) { memset(out, 0, sizeof *out); return 0; }

/* Each card's pool for cudaMallocAsync. It reserves in steps, and keeps them until it is trimmed. */

#define POOL_STEP (32 * MIB)

static int reserve_for_pool(int device, uint64_t bytes) {
  Pool *pool = &pools[device];
  uint64_t wanted = (bytes + POOL_STEP - 1) / POOL_STEP * POOL_STEP;
  if (wanted != pool->reserved && !charge(visible[device], wanted - pool->reserved)) return 0;
  if ((pool->reserved = wanted) > pool->reserved_peak) pool->reserved_peak = wanted;
  return 1;
}

cudaError_t cudaMallocAsync(void **out, size_t bytes, cudaStream_t s) {
  if (open_context(current)) return last_error;
  if (bytes > INT64_MAX / 2) return fail(cudaErrorMemoryAllocation);
  Pool *pool = &pools[current];
  pthread_mutex_lock(&lock);
  int has_room = pool->used + bytes <= pool->reserved || reserve_for_pool(current, pool->used + bytes);
  *out = has_room ? reserve((bytes + 4095) & ~4095ul) : NULL;
  if (*out && (pool->used += bytes) > pool->peak) pool->peak = pool->used;
  pthread_mutex_unlock(&lock);
  if (!*out) return fail(cudaErrorMemoryAllocation);
  remember(*out, bytes);
  return 0;
}

cudaError_t cudaFreeAsync(void *address, cudaStream_t s) {
  if (is_captured(s)) return 0;
  if (dead_context()) return last_error;
  Allocation *gone = forget(address);
  if (!gone) return fail(cudaErrorInvalidValue);
  pthread_mutex_lock(&lock);
  pools[gone->device].used -= gone->bytes;
  pthread_mutex_unlock(&lock);
  graphs_lose(address, gone->bytes);
  munmap(address, gone->bytes);
  free(gone);
  return 0;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t handle, size_t keep) {
  Pool *pool = (Pool *)handle;
  pthread_mutex_lock(&lock);
  if (keep < pool->reserved) reserve_for_pool(pool - pools, keep > pool->used ? keep : pool->used);
  pthread_mutex_unlock(&lock);
  return 0;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t *out, int device) { *out = (void *)&pools[device]; return 0; }

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr what, void *out) {
  if (unsafe_in_capture()) return last_error;
  if (what == cudaMemPoolAttrUsedMemCurrent) *(uint64_t *)out = ((Pool *)pool)->used;
  if (what == cudaMemPoolAttrUsedMemHigh) *(uint64_t *)out = ((Pool *)pool)->peak;
  if (what == cudaMemPoolAttrReservedMemCurrent) *(uint64_t *)out = ((Pool *)pool)->reserved;
  if (what == cudaMemPoolAttrReservedMemHigh) *(uint64_t *)out = ((Pool *)pool)->reserved_peak;
  return 0;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr what, void *value) {
  if (unsafe_in_capture()) return last_error;
  if (what == cudaMemPoolAttrUsedMemHigh) ((Pool *)pool)->peak = ((Pool *)pool)->used;
  if (what == cudaMemPoolAttrReservedMemHigh) ((Pool *)pool)->reserved_peak = ((Pool *)pool)->reserved;
  return 0;
}

/* Streams, events, graphs and launches */

cudaError_t cudaStreamCreate(cudaStream_t *out) { *out = new_handle(); return dead_context(); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned f) { return cudaStreamCreate(out); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned f, int p) { return cudaStreamCreate(out); }
cudaError_t cudaEventCreate(cudaEvent_t *out) { *out = new_handle(); return dead_context(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned f) { return cudaEventCreate(out); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return 0; }
cudaError_t cudaEventElapsedTime(float *out, cudaEvent_t a, cudaEvent_t b) { *out = 0; return 0; }
cudaError_t cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode m) { graph_begin(); capturing = s; capture_id++; return 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *out) { *out = s && s == capturing; return open_context(current); }
cudaError_t cudaStreamQuery(cudaStream_t s) { return dead_context(); }
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return dead_context(); }
cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t g, unsigned long long f) { *out = (cudaGraphExec_t)g; return 0; }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t g, unsigned long long f) { return cudaGraphInstantiateWithFlags(out, g, f); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *f, int n, size_t s, unsigned flags) { *out = 4; return 0; }

cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *out) {
  int broken = capture_broken;
  capturing = NULL, capture_broken = 0, *out = graph_end();
  return broken ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t s) {
  return graph_is_stale(graph) ? fail(sticky_error = cudaErrorIllegalAddress) : 0;
}

cudaError_t cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t s) {
  if (capability() < OLDEST_CAPABILITY) return fail(cudaErrorNoKernelImageForDevice);
  if (dead_context()) return last_error;
  if (is_captured(s)) graph_uses_arguments(arguments);
  return launch_is_illegal(f, arguments) ? last_error : 0;
}

cudaError_t __cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t s) {
  return cudaLaunchKernel(f, grid, block, arguments, shared, s);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode was = thread_mode;
  thread_mode = *mode, *mode = was;
  return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *count) {
  if (id) *id = capture_id;
  if (count) *count = 0;
  return cudaStreamIsCapturing(s, status);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *function) {
  int built = capability() == 89 ? 86 : capability(); /* PyTorch has no kernels of its own for 8.9 */
  *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = built, .binaryVersion = built};
  return 0;
}

/* A library's first use makes the context grow, outside PyTorch's allocator. */
static int load_library(int *loaded, uint64_t mib, void **handle) {
  if (!loaded[current]) loaded[current] = charge(visible[current], mib * MIB);
  *handle = new_handle();
  return loaded[current];
}

int cublasCreate_v2(void **out) {
  static int loaded[MAX_CARDS];
  return load_library(loaded, 60, out) ? 0 : 3; /* CUBLAS_STATUS_ALLOC_FAILED */
}

int cudnnCreate(void **out) {
  static int loaded[MAX_CARDS];
  return load_library(loaded, setting("SIMGPU_CUDNN_MIB", 0), out) ? 0 : 4000; /* its internal error */
}

/* The driver API */

int cuInit(unsigned flags) { device_count(); return driver_pid == getpid() ? 0 : 3; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = has_context[device]; return 0; }
int cuCtxGetCurrent(void **out) { *out = has_context[current] ? &has_context[current] : NULL; return 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) { *out = &has_context[device]; return open_context(device); }
int cuGetExportTable(const void **out, const void *id) { *out = NULL; return 801; /* not supported */ }
int cuDeviceGetCount(int *out) { *out = visible_count; return driver_pid ? 0 : 3; /* not initialised */ }
int cuDeviceGet(int *out, int device) { *out = device; return 0; }
int cuDeviceGetUuid_v2(char *out, int device) { memcpy(out, (char[16]){0x51, 0xa0, [15] = visible[device]}, 16); return driver_pid ? 0 : 3; }
int cuDeviceGetAttribute(int *out, int what, int device) { *out = 0; return 0; }
int cuDriverGetVersion(int *out) { return cudaDriverGetVersion(out); }
int cuGetErrorString(int code, const char **out) { *out = cudaGetErrorString(code); return 0; }
int cuMemAddressFree(void *address, size_t bytes) { free(forget(address)); return munmap(address, bytes); }
int cuMemUnmap(void *address, size_t bytes) { graphs_lose(address, bytes); return madvise(address, bytes, MADV_DONTNEED); }
int cuMemGetAllocationGranularity(size_t *out, const void *properties, int option) { *out = 2 * MIB; return 0; }

int cuMemAddressReserve(void **out, size_t bytes, size_t align, void *hint, uint64_t f) {
  if (!(*out = reserve(bytes))) return 2;
  remember(*out, bytes);
  return 0;
}

int cuMemCreate(Allocation **out, size_t bytes, const int *properties, uint64_t flags) {
  int device = properties[3]; /* CUmemAllocationProp.location.id */
  if (open_context(device) || !charge(visible[device], bytes)) return 2;
  *(*out = malloc(sizeof **out)) = (Allocation){NULL, bytes, device};
  return 0;
}

int cuMemRelease(Allocation *handle) {
  charge(visible[handle->device], -handle->bytes);
  free(handle);
  return 0;
}

/* With unified addressing, the cards use pinned memory at the host's own address. */
int cuMemHostAlloc(void **out, size_t bytes, unsigned flags) {
  if (!has_context[current]) return 201; /* invalid context */
  if (setting("SIMGPU_HOST_MAPPING", MAPS) == REFUSES) return 801; /* not supported */
  if (!(*out = reserve(bytes))) return 2; /* out of memory */
  remember_on(ON_THE_HOST, *out, bytes);
  return 0;
}

int cuMemFreeHost(void *address) {
  if (!is_on_the_host(address)) return 1; /* invalid value */
  Allocation *gone = forget(address);
  graphs_lose(address, gone->bytes);
  munmap(address, gone->bytes);
  free(gone);
  return 0;
}

int cuPointerGetAttribute(void *out, int what, char *address) {
  enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3 };
  enum { HOST = 1, DEVICE = 2 };
  if (!is_device_address(address)) return 1;
  int is_elsewhere = is_on_the_host(address) && setting("SIMGPU_HOST_MAPPING", MAPS) == MAPS_ELSEWHERE;
  if (what == MEMORY_TYPE) *(unsigned *)out = is_on_the_host(address) ? HOST : DEVICE;
  else if (what == DEVICE_POINTER) *(char **)out = address + (is_elsewhere ? 1ul << 40 : 0);
  else return 801;
  return 0;
}

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  void *ours = dlsym(RTLD_DEFAULT, name);
  *out = ours ? ours : (void *)succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return 0;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
  return cudaGetDriverEntryPointByVersion(name, out, CUDART_VERSION, flags, status);
}
#endif
