/* Preloaded, it moves the wall clock by the seconds that the link $CLOCK_OFFSET_LINK points to. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
	const char *link = getenv("CLOCK_OFFSET_LINK");
	char seconds[32] = "";
	int result = syscall(SYS_clock_gettime, clock, now);

	if (clock == CLOCK_REALTIME && link && readlink(link, seconds, sizeof(seconds) - 1) > 0)
		now->tv_sec += atol(seconds);
	return result;
}
