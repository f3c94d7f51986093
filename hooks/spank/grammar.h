/* The values that requests take. gpuhooks/policy/values.py must accept exactly the same. */
#ifndef GPUHOOKS_GRAMMAR_H
#define GPUHOOKS_GRAMMAR_H

#include <stdbool.h>

#define MAX_VALUE_CHARS 64
#define MAX_SLOWDOWN_PCT 50

bool is_clock(const char *text);
bool is_sm_clock(const char *text);
bool is_slowdown(const char *text);
bool is_power(const char *text);
bool is_sample(const char *text);
bool is_compute_mode(const char *text);
bool is_name(const char *text);

#endif
