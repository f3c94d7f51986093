#include "grammar.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define MIN_SAMPLE_S 0.1
#define MAX_SAMPLE_S 60.0

struct unit {
	const char *name; /* NULL ends a list, and is the unit of a bare number */
	int exponent;
	double factor;
};

struct quantity {
	char digits[MAX_VALUE_CHARS + 1];
	int decimals;
	const struct unit *unit;
};

static const struct unit frequency_units[] = {{"mhz", 0, 1}, {"ghz", 3, 1}, {NULL, 0, 1}};
static const struct unit power_units[] = {{"w", 0, 1}, {"kw", 3, 1}, {"%", 0, 1}, {NULL, 0, 1}};
static const struct unit percent_units[] = {{"%", 0, 1}, {NULL, 0, 1}};
static const struct unit time_units[] = {
	{"ms", -3, 1}, {"min", 0, 60}, {"m", 0, 60}, {"s", 0, 1}, {NULL, 0, 1},
};

/* What follows a lower-case word at the start of the text, or NULL. Ignores case and locale. */
static const char *after(const char *text, const char *word)
{
	for (; *word; text++, word++) {
		char letter = *text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text;

		if (letter != *word)
			return NULL;
	}
	return text;
}

static bool at_end(const char *rest)
{
	return rest && *rest == '\0';
}

static bool fits(const char *text)
{
	return strlen(text) <= MAX_VALUE_CHARS;
}

/* What follows a number and its optional unit, or NULL. The text must fit. */
static const char *read_quantity(const char *text, const struct unit *unit, struct quantity *out)
{
	int whole = strspn(text, DIGITS);
	const char *fraction = text + whole + (text[whole] == '.');
	int decimals = strspn(fraction, DIGITS);
	const char *rest = fraction + decimals;

	if (whole == 0 || (text[whole] == '.' && decimals == 0))
		return NULL;
	snprintf(out->digits, sizeof(out->digits), "%.*s%.*s", whole, text, decimals, fraction);
	out->decimals = decimals;

	for (; unit->name; unit++) {
		const char *end = after(rest + (*rest == ' '), unit->name);

		if (end) {
			rest = end;
			break;
		}
	}
	out->unit = unit;
	return rest;
}

static double amount(const struct quantity *quantity)
{
	char text[MAX_VALUE_CHARS + 16];

	/* Scaled as text, since 1.005 * 1000 is not 1005. With no point, no locale can differ. */
	snprintf(text, sizeof(text), "%se%d", quantity->digits,
		 quantity->unit->exponent - quantity->decimals);
	return strtod(text, NULL) * quantity->unit->factor;
}

bool is_clock(const char *text)
{
	struct quantity low, high;
	const char *rest;

	if (at_end(after(text, "low")) || at_end(after(text, "medium")) ||
	    at_end(after(text, "high")))
		return true;
	if (!fits(text) || !(rest = read_quantity(text, frequency_units, &low)))
		return false;
	if (at_end(rest))
		return amount(&low) > 0;
	if (*rest != '-' || !at_end(read_quantity(rest + 1, frequency_units, &high)))
		return false;
	if (!low.unit->name)
		low.unit = high.unit;
	return amount(&low) > 0 && amount(&low) <= amount(&high);
}

bool is_sm_clock(const char *text)
{
	return at_end(after(text, "auto")) || at_end(after(text, "default")) || is_clock(text);
}

/* Only 0 may lack its %, since a bare 0.05 could be meant either way. */
bool is_slowdown(const char *text)
{
	struct quantity slowdown;

	return fits(text) && at_end(read_quantity(text, percent_units, &slowdown)) &&
	       amount(&slowdown) <= (slowdown.unit->name ? MAX_SLOWDOWN_PCT : 0);
}

bool is_power(const char *text)
{
	struct quantity power;

	return fits(text) && at_end(read_quantity(text, power_units, &power)) && amount(&power) > 0;
}

bool is_sample(const char *text)
{
	struct quantity interval;

	return fits(text) && at_end(read_quantity(text, time_units, &interval)) &&
	       amount(&interval) >= MIN_SAMPLE_S && amount(&interval) <= MAX_SAMPLE_S;
}

bool is_compute_mode(const char *text)
{
	return at_end(after(text, "default")) || at_end(after(text, "exclusive"));
}

bool is_name(const char *text)
{
	static const char allowed[] =
		"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS "_.+-";

	return *text && fits(text) && at_end(text + strspn(text, allowed));
}
