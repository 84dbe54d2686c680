/* The blocks that PyTorch's allocator has freed, and not yet handed out again. */
#pragma once
#include <stddef.h>

int is_in_a_freed_block(const void *address);
void forget_freed_blocks(const void *address, size_t bytes);
