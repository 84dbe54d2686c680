/* A launch says nothing of its arguments, but a kernel's mangled name has their types. */
#define _GNU_SOURCE
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "launches.h"

/* Which argument starts with the tensors' addresses, and how many of them are sure to be set.
 * `pointers` has a bit for each further argument that is itself an address. */
typedef struct { const void *function; int argument, addresses, asserts, pointers; } Kernel;

static void *kernels;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int by_function(const void *a, const void *b) {
  const char *x = ((const Kernel *)a)->function, *y = ((const Kernel *)b)->function;
  return (x > y) - (x < y);
}

void __cudaRegisterFunction(void **module, const char *function, char *symbol, const char *name) {
  Kernel kernel = {function};
  const char *array = strstr(name, "St5arrayIPcLm");
  if (array && (strstr(name, "vectorized_elementwise_kernel") || strstr(name, "unrolled_elementwise_kernel")))
    kernel.argument = 2, kernel.addresses = atoi(array + strlen("St5arrayIPcLm"));
  else if (strstr(name, "multi_tensor_apply_kernel"))
    kernel.addresses = 1;
  else if (strstr(name, "_assert_async_cuda_kernelIb")) /* This one is for a tensor of one bool. */
    kernel.addresses = kernel.asserts = 1;
  /* These are bitsandbytes' 4-bit kernels. Each takes the packed weights and their scales. */
  else if (strstr(name, "kDequantizeBlockwise"))
    kernel.pointers = 1 << 1 | 1 << 2 | 1 << 3;
  else if (strstr(name, "kgemm_4bit_inference_naive"))
    kernel.pointers = 1 << 3 | 1 << 4 | 1 << 5;
  else if (strstr(name, "gemm_4bit_s"))
    kernel.pointers = 1 << 0 | 1 << 1 | 1 << 2;
  if (!kernel.addresses && !kernel.pointers) return;
  pthread_mutex_lock(&lock);
  tsearch(memcpy(malloc(sizeof kernel), &kernel, sizeof kernel), &kernels, by_function);
  pthread_mutex_unlock(&lock);
}

int __cudaGetKernel(const void **out, const void *function) { *out = function; return 0; }

int launch_is_illegal(const void *function, void **arguments) {
  pthread_mutex_lock(&lock);
  Kernel **found = tfind(&(Kernel){function}, &kernels, by_function);
  Kernel kernel = found ? **found : (Kernel){0};
  pthread_mutex_unlock(&lock);
  for (int i = 0; i < kernel.addresses; i++)
    if (touch(((void **)arguments[kernel.argument])[i])) return 1;
  for (int i = 0; kernel.pointers >> i; i++)
    if (kernel.pointers >> i & 1 && touch(*(void **)arguments[i])) return 1;
  if (kernel.asserts && !**(char **)arguments[0]) trip_assert(); /* The launch itself succeeds. */
  return 0;
}
