/* NVML, as far as memory monitors call it. The structs follow nvidia-ml-py's declarations. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ledger.h"

enum { OK, UNINITIALIZED, INVALID, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, VERSION_MISMATCH = 25 };
typedef struct { uint64_t total, free, used; } Memory;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; uint64_t bytes; } Process; /* how every version of it starts */

/* Under MIG there is one GPU, and the simulated cards are its instances. */
#define MIG setting("SIMGPU_MIG", 0)
#define PARENT 0xff
#define CARD(handle) ((int)(intptr_t)(handle) - 1)
#define HANDLE(card) ((void *)(intptr_t)((card) + 1))
#define DRIVER_VERSION text_setting("SIMGPU_DRIVER_VERSION", "580.00")
#define UNSUPPORTED(name) int name() { return NOT_SUPPORTED; }

static int users; /* each nvmlInit adds one, and each nvmlShutdown takes one off */

static int answer(void *h) { /* the injected delay and error of every device query */
  int delay_ms = setting("SIMGPU_NVML_DELAY_MS", 0);
  if (delay_ms) usleep(1000 * delay_ms);
  return CARD(h) == PARENT ? NO_PERMISSION : setting("SIMGPU_NVML_ERROR", OK);
}

int nvmlInitWithFlags(unsigned flags) {
  static int opened;
  if (!opened++) open_device_file("nvidiactl");
  users++;
  return setting("SIMGPU_NVML_INIT_ERROR", OK);
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { return "simulated NVML error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned n) { snprintf(out, n, "%s", DRIVER_VERSION); return OK; }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = setting("SIMGPU_DRIVER", 13000); return OK; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = MIG ? 1 : card_count(); return users ? OK : UNINITIALIZED; }
int nvmlDeviceGetIndex(void *h, unsigned *out) { *out = CARD(h) % PARENT; return OK; }
int nvmlDeviceGetName(void *h, char *out, unsigned n) { snprintf(out, n, "%s", text_setting("SIMGPU_NVML_NAME", text_setting("SIMGPU_NAME", "Simulated GPU"))); return OK; }
int nvmlDeviceGetUUID(void *h, char *out, unsigned n) { snprintf(out, n, CARD_UUID, MIG && CARD(h) != PARENT ? "MIG" : "GPU", CARD(h)); return OK; }
int nvmlDeviceGetComputeMode(void *h, int *out) { *out = 0; return OK; }
int nvmlDeviceGetUtilizationRates(void *h, unsigned *out) { out[0] = out[1] = 0; return answer(h); }
int nvmlDeviceGetCudaComputeCapability(void *h, int *major, int *minor) { *major = capability() / 10; *minor = capability() % 10; return OK; }
int nvmlDeviceGetMigMode(void *h, unsigned *current, unsigned *pending) { *current = *pending = 1; return MIG ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(void *h, unsigned *out) { *out = MIG ? 7 : 0; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(void *h, unsigned instance, void **out) {
  *out = HANDLE(instance);
  return !MIG ? NOT_SUPPORTED : instance < (unsigned)card_count() ? OK : NOT_FOUND;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned card, void **out) {
  *out = HANDLE(MIG ? PARENT : card);
  return card < (unsigned)(MIG ? 1 : card_count()) ? OK : INVALID;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **out) {
  unsigned card;
  if (sscanf(uuid, "%*3[GPUMI]-51a00000-0000-0000-0000-%x", &card) != 1) return NOT_FOUND;
  *out = HANDLE(card);
  return card < (unsigned)card_count() || (MIG && card == PARENT) ? OK : NOT_FOUND;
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
  uint64_t total = card_total(CARD(h)), unused = card_free(CARD(h));
  *out = (Memory){total, unused, total - unused};
  return setting("SIMGPU_UNIFIED", 0) ? NOT_SUPPORTED : answer(h);
}

int nvmlDeviceGetMemoryInfo_v2(void *h, MemoryV2 *out) {
  Memory memory;
  if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
  int code = nvmlDeviceGetMemoryInfo(h, &memory);
  *out = (MemoryV2){out->version, memory.total, card_reserved(), memory.free, memory.used - card_reserved()};
  return code;
}

static int list_processes(void *h, int list, unsigned *count, char *out, size_t entry_size) {
  Holding holdings[256];
  unsigned room = *count;
  int code = answer(h);
  if (code) return code;
  *count = 0;
  for (int i = card_holdings(CARD(h), holdings, 256); i--;) {
    if (!(holdings[i].lists & list) || setting("SIMGPU_HIDE_PROCESSES", 0)) continue;
    uint64_t bytes = setting("SIMGPU_HIDE_PROCESS_BYTES", 0) ? ~0ull : holdings[i].bytes;
    if (*count < room) {
      Process *entry = memset(out + *count * entry_size, 0xff, entry_size); /* no instance ids */
      *entry = (Process){holdings[i].pid + setting("SIMGPU_PID_OFFSET", 0), bytes};
    }
    ++*count;
  }
  return *count > room ? TOO_SMALL : OK;
}

/* Drivers from 535.43 until 535.86 added a field to the entry, and kept the function's name. */
static size_t v3_entry_size(void) {
  int major = 0, minor = 0;
  sscanf(DRIVER_VERSION, "%d.%d", &major, &minor);
  return major == 535 && minor >= 43 && minor < 86 ? 32 : 24;
}

#define PROCESSES(name, list) \
  int name(void *h, unsigned *count, char *out) { return list_processes(h, list, count, out, 16); } \
  int name##_v2(void *h, unsigned *count, char *out) { return list_processes(h, list, count, out, 24); } \
  int name##_v3(void *h, unsigned *count, char *out) { return list_processes(h, list, count, out, v3_entry_size()); }

PROCESSES(nvmlDeviceGetComputeRunningProcesses, COMPUTE)
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS)

UNSUPPORTED(nvmlDeviceGetTemperature)
UNSUPPORTED(nvmlDeviceGetPowerUsage)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfoV)
UNSUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType)
UNSUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)
