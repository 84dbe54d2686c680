/* The files in which a container differs from its host: a cgroup's limit, and gVisor's /proc. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ledger.h"

static int file_of(const char *text) {
  int fd = memfd_create("simgpu", MFD_CLOEXEC);
  pwrite(fd, text, strlen(text), 0);
  return fd;
}

static int file_of_number(uint64_t number) {
  char text[32];
  snprintf(text, sizeof text, "%lu\n", number);
  return file_of(text);
}

static uint64_t resident_bytes(void) {
  uint64_t pages = 0;
  FILE *file = fopen("/proc/self/statm", "r");
  fscanf(file, "%*u %lu", &pages);
  fclose(file);
  return pages * getpagesize();
}

static int stat_without_flags(int fd) { /* they are the seventh field after the name */
  char real[1024] = "", text[1024];
  read(fd, real, sizeof real - 1);
  char *flags = strrchr(real, ')');
  if (!flags) return fd;
  close(fd);
  for (int field = 0; field < 7; field++) flags = strchr(flags, ' ') + 1;
  snprintf(text, sizeof text, "%.*s0%s", (int)(flags - real), real, strchr(flags, ' '));
  return file_of(text);
}

int open64(const char *path, int flags, ...) { /* Python opens its files through this one */
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  uint64_t limit = setting("SIMGPU_RAM_MIB", 0) * MIB;
  if (limit && !strcmp(path, "/proc/self/cgroup")) return file_of("0::/\n");
  if (limit && !strcmp(path, "/sys/fs/cgroup/memory.max")) return file_of_number(limit);
  if (limit && !strcmp(path, "/sys/fs/cgroup/memory.current")) return file_of_number(resident_bytes());
  int fd = openat(AT_FDCWD, path, flags, mode);
  int has_flags = fd >= 0 && !fnmatch("/proc/*/stat", path, FNM_PATHNAME);
  return has_flags && setting("SIMGPU_GVISOR", 0) ? stat_without_flags(fd) : fd;
}
