/* The driver never hears of a block that the caching allocator frees, so a stale address stays
 * valid for it. PyTorch does tell its profiler, and the simulator listens there. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "blocks.h"
#include "ledger.h"

#define REPORT "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"
#define CUDA 1 /* a c10::DeviceType */

typedef struct { const char *start, *end; } Range;
typedef struct { int8_t type, index; } Device;
typedef void Report(void *address, int64_t change, size_t allocated, size_t reserved, Device device);

static void *freed;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Ranges that overlap compare equal. */
static int by_address(const void *a, const void *b) {
  const Range *x = a, *y = b;
  return x->end <= y->start ? -1 : y->end <= x->start;
}

static void add(const char *start, const char *end) {
  if (start >= end) return;
  Range *range = malloc(sizeof *range);
  *range = (Range){start, end};
  tsearch(range, &freed, by_address);
}

int is_in_a_freed_block(const void *address) {
  if (!freed) return 0;
  pthread_mutex_lock(&lock);
  int found = tfind(&(Range){address, (const char *)address + 1}, &freed, by_address) != NULL;
  pthread_mutex_unlock(&lock);
  return found;
}

void forget_freed_blocks(const void *address, size_t bytes) {
  Range taken = {address, (const char *)address + bytes}, **found;
  pthread_mutex_lock(&lock);
  while ((found = tfind(&taken, &freed, by_address))) {
    Range *overlapping = *found;
    tdelete(overlapping, &freed, by_address);
    add(overlapping->start, taken.start);
    add(taken.end, overlapping->end);
    free(overlapping);
  }
  pthread_mutex_unlock(&lock);
}

Report report __asm__(REPORT);
void report(void *address, int64_t change, size_t allocated, size_t reserved, Device device) {
  static Report *real;
  static int checks_addresses;
  if (!real) {
    checks_addresses = setting("SIMGPU_STALE_ADDRESSES", 0);
    real = dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), REPORT);
  }
  if (checks_addresses && device.type == CUDA) {
    forget_freed_blocks(address, labs(change));
    pthread_mutex_lock(&lock);
    add(address, (char *)address - change); /* A free has a negative change. */
    pthread_mutex_unlock(&lock);
  }
  real(address, change, allocated, reserved, device);
}
