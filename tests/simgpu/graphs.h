/* Captured graphs, and the device memory that a replay of each would touch. */
#pragma once
#include <stddef.h>

void graph_begin(void);
void *graph_end(void);
void graph_uses(const void *address);        /* nothing, unless a capture is under way */
void graph_uses_arguments(void **arguments); /* of a kernel launch */
void graphs_lose(const void *address, size_t bytes);
int graph_is_stale(void *graph);

int is_device_address(const void *address); /* in runtime.c */
