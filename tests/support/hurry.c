/*
 * Preloaded into a test cluster's slurmctld, which looks for jobs past their time limit only
 * every 30 s and has no setting for that. While the file HURRY exists, that check is always due.
 */
#include <time.h>
#include <unistd.h>

#define PERIOD_S 30

double difftime(time_t now, time_t then)
{
	if (now > then && now - then < PERIOD_S && access(HURRY, F_OK) == 0)
		return PERIOD_S;
	return now - then;
}
