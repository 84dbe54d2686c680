/* Work that is given a pointer to no device memory, such as that of an emptied storage. */
#pragma once

int launch_is_illegal(const void *function, void **arguments);

int touch(const void *address); /* in runtime.c: 0, or the sticky error that this causes */
void trip_assert(void);
