/* The simulated machine: its cards, and which process holds how much of each.
 *
 * A process that opens a context keeps one locked file under $SIMGPU_DIR. Its bytes count as
 * used while the lock is held. A forked child inherits the lock, so it keeps the memory of a
 * dead parent in use, listed under the dead pid, as an inherited /dev/nvidia* descriptor does. */
#pragma once
#include <stdint.h>

#define MAX_CARDS 16
#define MIB (1024ull * 1024)
#define CARD_UUID "GPU-51a00000-0000-0000-0000-0000000000%02x"

typedef struct { int pid, unlisted; uint64_t bytes; } Holding;

int setting(const char *name, int fallback);
int card_count(void);
uint64_t card_total(int card);
uint64_t card_reserved(void); /* set aside by the driver: NVML v1 counts it as used */
uint64_t card_used(int card);
int card_holdings(int card, Holding *out, int most);
void open_device_file(const char *name); /* $SIMGPU_DIR/dev/<name>, kept open */
int charge(int card, int64_t bytes); /* 0 if the card has no room */
