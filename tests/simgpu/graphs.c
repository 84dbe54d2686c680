/* A graph keeps raw addresses, and no claim on the memory behind them. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "graphs.h"

#define MOST_ARGUMENTS 16
#define WORDS_PER_ARGUMENT 4

typedef struct Graph { const char **addresses; size_t count; int is_stale; struct Graph *older; } Graph;

static Graph *newest, *recording;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void graph_begin(void) {
  pthread_mutex_lock(&lock);
  recording = calloc(1, sizeof *recording);
  recording->older = newest;
  newest = recording;
  pthread_mutex_unlock(&lock);
}

void *graph_end(void) {
  recording = NULL;
  return newest;
}

void graph_uses(const void *address) {
  Graph *graph = recording;
  if (!graph || !is_device_address(address)) return;
  pthread_mutex_lock(&lock);
  graph->addresses = realloc(graph->addresses, (graph->count + 1) * sizeof address);
  graph->addresses[graph->count++] = address;
  pthread_mutex_unlock(&lock);
}

/* The list has no end mark. Its entries point at the launcher's own copies, up the stack. */
void graph_uses_arguments(void **arguments) {
  pthread_attr_t attributes;
  char *bottom, *here = (char *)&attributes;
  size_t size;
  pthread_getattr_np(pthread_self(), &attributes);
  pthread_attr_getstack(&attributes, (void **)&bottom, &size);
  pthread_attr_destroy(&attributes);
  for (int i = 0; i < MOST_ARGUMENTS; i++) {
    void *words[WORDS_PER_ARGUMENT];
    char *argument = arguments[i];
    if (argument < here || argument + sizeof words > bottom + size) return;
    memcpy(words, argument, sizeof words);
    for (int word = 0; word < WORDS_PER_ARGUMENT; word++) graph_uses(words[word]);
  }
}

void graphs_lose(const void *address, size_t bytes) {
  const char *start = address;
  pthread_mutex_lock(&lock);
  for (Graph *graph = newest; graph; graph = graph->older)
    for (size_t i = 0; i < graph->count && !graph->is_stale; i++)
      graph->is_stale = graph->addresses[i] >= start && graph->addresses[i] < start + bytes;
  pthread_mutex_unlock(&lock);
}

int graph_is_stale(void *graph) { return ((Graph *)graph)->is_stale; }
