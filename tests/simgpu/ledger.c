#define _GNU_SOURCE
#include "ledger.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t *own;
static pthread_mutex_t own_lock = PTHREAD_MUTEX_INITIALIZER;

int setting(const char *name, int fallback) {
  const char *text = getenv(name);
  return text && *text ? atoi(text) : fallback;
}

const char *text_setting(const char *name, const char *fallback) {
  const char *text = getenv(name);
  return text && *text ? text : fallback;
}

int capability(void) { return setting("SIMGPU_CAPABILITY", 86); }

static int card_sizes(uint64_t *sizes) {
  const char *text = getenv("SIMGPU_MIB");
  int count = 0;
  for (char *at = (char *)(text ? text : "8192"); *at && count < MAX_CARDS; at += *at != 0)
    sizes[count++] = strtoull(at, &at, 10) * MIB;
  return count;
}

int card_count(void) {
  uint64_t sizes[MAX_CARDS];
  return card_sizes(sizes);
}

uint64_t card_total(int card) {
  uint64_t sizes[MAX_CARDS];
  return card < card_sizes(sizes) ? sizes[card] : 0;
}

uint64_t card_reserved(void) { return setting("SIMGPU_RESERVED_MIB", 256) * MIB; }

int card_holdings(int card, Holding *out, int most) {
  DIR *dir = opendir(getenv("SIMGPU_DIR"));
  int count = 0;
  for (struct dirent *entry; dir && count < most && (entry = readdir(dir));) {
    int pid = 0, lists = 0;
    sscanf(entry->d_name, "%d.%d", &pid, &lists);
    int fd = pid > 0 ? openat(dirfd(dir), entry->d_name, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) continue;
    uint64_t bytes = 0;
    int held = flock(fd, LOCK_SH | LOCK_NB) != 0;
    if (held && pread(fd, &bytes, sizeof bytes, card * sizeof bytes) > 0 && bytes)
      out[count++] = (Holding){pid, lists, bytes};
    close(fd);
  }
  if (dir) closedir(dir);
  return count;
}

uint64_t card_used(int card) {
  Holding holdings[256];
  uint64_t used = 0;
  for (int i = card_holdings(card, holdings, 256); i--;) used += holdings[i].bytes;
  return used;
}

uint64_t card_free(int card) {
  uint64_t total = card_total(card), taken = card_reserved() + card_used(card);
  return taken < total ? total - taken : 0;
}

void open_device_file(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/dev", getenv("SIMGPU_DIR"));
  mkdir(path, 0777);
  snprintf(path, sizeof path, "%s/dev/%s", getenv("SIMGPU_DIR"), name);
  open(path, O_RDONLY | O_CREAT | O_CLOEXEC, 0666);
}

static void open_own_file(void) {
  char path[4096];
  open_device_file("nvidia-uvm");
  const char *type = text_setting("SIMGPU_PROCESS_TYPE", "C");
  int lists = (strchr(type, 'C') ? COMPUTE : 0) | (strchr(type, 'G') ? GRAPHICS : 0);
  if (setting("SIMGPU_UNLISTED", 0)) lists = 0;
  snprintf(path, sizeof path, "%s/%d.%d", getenv("SIMGPU_DIR"), getpid(), lists);
  int fd = open(path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
  if (fd < 0 || flock(fd, LOCK_EX) || ftruncate(fd, MAX_CARDS * sizeof *own)) {
    perror("simgpu: cannot write under $SIMGPU_DIR");
    abort();
  }
  own = mmap(NULL, MAX_CARDS * sizeof *own, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

int charge(int card, int64_t bytes) {
  pthread_mutex_lock(&own_lock);
  if (!own) open_own_file();
  uint64_t room = card_total(card) + setting("SIMGPU_SPILL_MIB", 0) * MIB;
  int fits = bytes <= 0 || card_reserved() + card_used(card) + bytes <= room;
  if (fits) own[card] += bytes;
  pthread_mutex_unlock(&own_lock);
  return fits;
}
