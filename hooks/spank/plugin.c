/*
 * Adds the --gpu-* options to sbatch, srun and salloc, and hands them to the Prolog and Epilog as
 * SPANK_GPUHOOKS_GPU_*. Users can forge those, so the hooks check them again, and decide.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <slurm/spank.h>

#include "grammar.h"

SPANK_PLUGIN(gpuhooks, 1)

/* `gpuhooks doctor` looks for this text: a build with -z now can't be loaded outside Slurm. */
#define QUOTE(token) #token
#define TEXT(macro) QUOTE(macro)
const char gpuhooks_built_for[] = "gpuhooks built for Slurm " TEXT(SLURM_VERSION_NUMBER);

/* sbatch and salloc put each job-control variable into the job's environment under this prefix. */
#define EXPORTED "SLURM_SPANK_"

#define CLOCK_FORMS "a clock above 0 such as 1320, 1320MHz or 1.32GHz, " \
		    "a range from low to high such as 1005-1410, or low, medium or high"
#define NAME_FORMS "a name of up to " TEXT(MAX_VALUE_CHARS) " letters, digits and _ . + -"

struct request {
	char *name;
	char *placeholder; /* NULL for a flag */
	char *help;
	bool (*accepts)(const char *text);
	const char *forms;
};

static const struct request requests[] = {
	{"gpu-clock", "CLOCK",
	 "Lock the SM clock of the job's GPUs: MHz, MIN-MAX, low, medium or high. "
	 "With auto it is lowered where that saves energy, and default declines a site's auto",
	 is_sm_clock, "auto, default, " CLOCK_FORMS},
	{"gpu-slowdown", "PERCENT",
	 "The most that an auto clock may slow the job, such as 5%; 0 declines auto",
	 is_slowdown, "a percentage from 0% to " TEXT(MAX_SLOWDOWN_PCT) "%, such as 5%"},
	{"gpu-mem-clock", "CLOCK",
	 "Lock their memory clock: MHz, MIN-MAX, low, medium or high",
	 is_clock, CLOCK_FORMS},
	{"gpu-power", "LIMIT",
	 "Limit each GPU's power: watts, or a percentage of its default limit",
	 is_power, "a limit above 0 such as 300, 300W, 0.3kW or 70%"},
	{"gpu-profile", "NAME",
	 "Use one of the site's named sets of GPU settings",
	 is_name, NAME_FORMS},
	{"gpu-filter", "NAME",
	 "Show tasks only those of their GPUs that pass one of the site's filters",
	 is_name, NAME_FORMS},
	{"gpu-compute-mode", "MODE",
	 "Set the GPUs' compute mode: default or exclusive",
	 is_compute_mode, "default or exclusive"},
	{"gpu-sample", "INTERVAL",
	 "Sample the GPUs this often: 100ms to 60s",
	 is_sample, "an interval from 0.1s to 60s such as 500ms, 5s or 1min"},
	{"gpu-mps", NULL, "Start a private MPS daemon on the job's GPUs", NULL, NULL},
	{"gpu-optional", NULL, "Run the job even if a GPU request can't be met", NULL, NULL},
};

#define REQUEST_COUNT (sizeof(requests) / sizeof(requests[0]))

/* For the job, or the component of a heterogeneous job, whose options are being read. */
static char given[REQUEST_COUNT][MAX_VALUE_CHARS + 1];

struct variable {
	char exported[96];
	const char *name; /* the same without EXPORTED */
};

static void name_variable(struct variable *variable, const char *prefix, const char *option,
			  bool upper)
{
	snprintf(variable->exported, sizeof(variable->exported), EXPORTED "%s%s", prefix, option);
	variable->name = variable->exported + strlen(EXPORTED);
	for (char *letter = variable->exported; *letter; letter++) {
		if (*letter == '-')
			*letter = '_';
		else if (upper && *letter >= 'a' && *letter <= 'z')
			*letter += 'A' - 'a';
	}
}

static bool submitting(void)
{
	return spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR;
}

static int take_option(int index, const char *text, int remote)
{
	const struct request *request = &requests[index];

	/* On a node the text is anyone's, nothing here needs it, and a failure could drain. */
	if (remote || !submitting())
		return 0;
	if (request->accepts && !(text && request->accepts(text))) {
		slurm_error("gpuhooks: --%s takes %s", request->name, request->forms);
		return -1;
	}
	snprintf(given[index], sizeof(given[index]), "%s", request->accepts ? text : "1");
	return 0;
}

/*
 * Slurm exports its own copy of each option, and ranks that above #SBATCH lines. Left there, it
 * would overrule the next component of a heterogeneous job, and any job that this one submits.
 */
static void drop_slurms_copy(spank_t spank, const struct request *request)
{
	struct variable copy;

	name_variable(&copy, "_SLURM_SPANK_OPTION_gpuhooks_", request->name, false);
	spank_job_control_unsetenv(spank, copy.name);
	unsetenv(copy.name);
}

/*
 * Without PrologFlags=Alloc a node's Prolog runs at its first step and is given that step's
 * variables, so a step must carry the job's request. In a heterogeneous job there is no telling
 * which component a step is for, and no request is better than another component's.
 */
static const char *value_for_step(const struct request *request, const struct variable *variable,
				  const char *asked)
{
	const char *jobs = getenv(variable->exported);

	if (*asked && !(jobs && strcmp(jobs, asked) == 0))
		slurm_error("gpuhooks: --%s is ignored for a step: give it to sbatch or salloc",
			    request->name);
	return jobs && !getenv("SLURM_HET_SIZE") ? jobs : "";
}

static int pass_on(spank_t spank, const struct request *request, const char *value)
{
	struct variable variable;
	spank_err_t error;

	name_variable(&variable, "GPUHOOKS_", request->name, true);
	if (spank_context() == S_CTX_LOCAL && getenv("SLURM_JOB_ID"))
		value = value_for_step(request, &variable, value);
	else if (*value)
		setenv(variable.exported, value, 1); /* for steps started by srun's own tasks */
	else
		unsetenv(variable.exported); /* from the job that submits this one */

	if (!*value) {
		spank_job_control_unsetenv(spank, variable.name); /* from the last component */
		return 0;
	}
	error = spank_job_control_setenv(spank, variable.name, value, 1);
	if (error != ESPANK_SUCCESS) {
		slurm_error("gpuhooks: can't pass on --%s: %s", request->name,
			    spank_strerror(error));
		return -1;
	}
	return 0;
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	(void)argc;
	(void)argv;

	/* slurmstepd is sent srun's options too, and logs an error for any that it doesn't know. */
	if (!submitting() && spank_context() != S_CTX_REMOTE)
		return 0;

	for (size_t index = 0; index < REQUEST_COUNT; index++) {
		const struct request *request = &requests[index];
		struct spank_option option = {
			.name = request->name,
			.arginfo = request->placeholder,
			.usage = request->help,
			.has_arg = request->placeholder != NULL,
			.val = index,
			.cb = take_option,
		};
		spank_err_t error = spank_option_register(spank, &option);

		if (error != ESPANK_SUCCESS)
			slurm_error("gpuhooks: can't add --%s: %s", request->name,
				    spank_strerror(error));
	}
	return 0;
}

/* Called once for each component of a heterogeneous job. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
	(void)argc;
	(void)argv;

	if (!submitting())
		return 0;

	for (size_t index = 0; index < REQUEST_COUNT; index++) {
		drop_slurms_copy(spank, &requests[index]);
		if (pass_on(spank, &requests[index], given[index]) != 0)
			return -1;
		given[index][0] = '\0';
	}
	return 0;
}
