/* The simulated machine: its cards, and which process holds how much of each.
 *
 * A process that opens a context keeps one locked file under $SIMGPU_DIR. Its bytes count as
 * used while the lock is held. A forked child inherits the lock, so it keeps the memory of a
 * dead parent in use, listed under the dead pid, as an inherited /dev/nvidia* descriptor does. */
#pragma once
#include <stdint.h>

#define MAX_CARDS 16
#define MIB (1024ull * 1024)
#define CARD_UUID "%s-51a00000-0000-0000-0000-0000000000%02x" /* after "GPU" or "MIG" */

enum { COMPUTE = 1, GRAPHICS = 2 }; /* NVML's two lists of processes */
typedef struct { int pid, lists; uint64_t bytes; } Holding;

int setting(const char *name, int fallback);
const char *text_setting(const char *name, const char *fallback);
int capability(void); /* 86 for 8.6 */
int card_count(void);
uint64_t card_total(int card);
uint64_t card_reserved(void); /* set aside by the driver: NVML v1 counts it as used */
uint64_t card_used(int card);
uint64_t card_free(int card); /* 0 once memory has spilled to the host */
int card_holdings(int card, Holding *out, int most);
void open_device_file(const char *name); /* $SIMGPU_DIR/dev/<name>, kept open */
int charge(int card, int64_t bytes); /* 0 if the card has no room */
