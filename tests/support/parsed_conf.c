/* Prints the hooks and flags of $SLURM_CONF, read by the parser that slurmd is linked with. */
#include <slurm/slurm.h>
#include <stdio.h>

extern slurm_conf_t slurm_conf;

static void show(const char *key, const char *value)
{
    if (value && *value)
        printf("%s=%s\n", key, value);
}

int main(void)
{
    slurm_init(NULL);
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(24, 5, 0)
    for (unsigned at = 0; at < slurm_conf.prolog_cnt; at++)
        show("prolog", slurm_conf.prolog[at]);
    for (unsigned at = 0; at < slurm_conf.epilog_cnt; at++)
        show("epilog", slurm_conf.epilog[at]);
#else
    show("prolog", slurm_conf.prolog);
    show("epilog", slurm_conf.epilog);
#endif
    show("task-prolog", slurm_conf.task_prolog);
    show("task-epilog", slurm_conf.task_epilog);
    show("others", slurm_conf.srun_prolog);
    show("others", slurm_conf.mail_prog);
    printf("flags=%u\n", slurm_conf.prolog_flags);
    printf("needed=%u\n", PROLOG_FLAG_ALLOC | PROLOG_FLAG_DEFER_BATCH);
    return 0;
}
