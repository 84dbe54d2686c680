/* NVML, as far as memory monitors call it. The structs follow nvidia-ml-py's declarations. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ledger.h"

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, VERSION_MISMATCH = 25 };
typedef struct { uint64_t total, free, used; } Memory;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; uint64_t bytes; unsigned gpu_instance, compute_instance; } Process;

#define CARD(handle) ((int)(intptr_t)(handle) - 1)
#define UNSUPPORTED(name) int name() { return NOT_SUPPORTED; }

static int answer(void) { /* the injected delay and error of every device query */
  int delay_ms = setting("SIMGPU_NVML_DELAY_MS", 0);
  if (delay_ms) usleep(1000 * delay_ms);
  return setting("SIMGPU_NVML_ERROR", OK);
}

int nvmlInitWithFlags(unsigned flags) {
  static int opened;
  if (!opened++) open_device_file("nvidiactl");
  return setting("SIMGPU_NVML_INIT_ERROR", OK);
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "simulated NVML error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned n) { snprintf(out, n, "580.00"); return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = setting("SIMGPU_DRIVER", 13000); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = card_count(); return OK; }
int nvmlDeviceGetIndex(void *h, unsigned *out) { *out = CARD(h); return OK; }
int nvmlDeviceGetName(void *h, char *out, unsigned n) { snprintf(out, n, "Simulated GPU"); return OK; }
int nvmlDeviceGetUUID(void *h, char *out, unsigned n) { snprintf(out, n, CARD_UUID, CARD(h)); return OK; }
int nvmlDeviceGetComputeMode(void *h, int *out) { *out = 0; return OK; }
int nvmlDeviceGetUtilizationRates(void *h, unsigned *out) { out[0] = out[1] = 0; return answer(); }
int nvmlDeviceGetCudaComputeCapability(void *h, int *major, int *minor) { *major = 8; *minor = 6; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned card, void **out) {
  if (card >= (unsigned)card_count()) return INVALID;
  *out = (void *)(intptr_t)(card + 1);
  return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **out) {
  unsigned card;
  return sscanf(uuid, "GPU-51a00000-0000-0000-0000-%x", &card) == 1
             ? nvmlDeviceGetHandleByIndex_v2(card, out) : NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, void **out) {
  unsigned domain, bus;
  return sscanf(bus_id, "%x:%x", &domain, &bus) == 2
             ? nvmlDeviceGetHandleByIndex_v2(bus - 1, out) : NOT_FOUND;
}

static void log_query(void) { /* one byte for each, so that a test can count them */
  const char *path = getenv("SIMGPU_NVML_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) fputc('.', log), fclose(log);
}

int nvmlDeviceGetMemoryInfo(void *h, Memory *out) {
  log_query();
  uint64_t total = card_total(CARD(h)), used = card_reserved() + card_used(CARD(h));
  *out = (Memory){total, total - used, used};
  return setting("SIMGPU_UNIFIED", 0) ? NOT_SUPPORTED : answer();
}

int nvmlDeviceGetMemoryInfo_v2(void *h, MemoryV2 *out) {
  Memory memory;
  if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
  int code = nvmlDeviceGetMemoryInfo(h, &memory);
  *out = (MemoryV2){out->version, memory.total, card_reserved(), memory.free, memory.used - card_reserved()};
  return code;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *h, unsigned *count, Process *out) {
  Holding holdings[256];
  unsigned room = *count;
  int code = answer();
  if (code) return code;
  *count = 0;
  for (int i = card_holdings(CARD(h), holdings, 256); i--;) {
    if (holdings[i].unlisted || setting("SIMGPU_HIDE_PROCESSES", 0)) continue;
    uint64_t bytes = setting("SIMGPU_HIDE_PROCESS_BYTES", 0) ? ~0ull : holdings[i].bytes;
    if (*count < room)
      out[*count] = (Process){holdings[i].pid + setting("SIMGPU_PID_OFFSET", 0), bytes, ~0u, ~0u};
    ++*count;
  }
  return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(void *h, unsigned *count, Process *out) {
  return nvmlDeviceGetComputeRunningProcesses_v3(h, count, out);
}

int nvmlDeviceGetComputeRunningProcesses(void *h, unsigned *count, void *out) {
  struct { unsigned pid; uint64_t bytes; } *narrow = out;
  Process wide[256];
  unsigned room = *count;
  *count = 256;
  int code = nvmlDeviceGetComputeRunningProcesses_v3(h, count, wide);
  for (unsigned i = 0; !code && i < *count && i < room; i++)
    narrow[i].pid = wide[i].pid, narrow[i].bytes = wide[i].bytes;
  return code ? code : *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void *h, unsigned *count, void *out) { *count = 0; return OK; }

UNSUPPORTED(nvmlDeviceGetMigMode)
UNSUPPORTED(nvmlDeviceGetTemperature)
UNSUPPORTED(nvmlDeviceGetPowerUsage)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
