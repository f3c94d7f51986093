"""What `top` runs inside a job where there is no archive. The sampler knows it by this text."""

NAME = "gpuhooks-top"
BEGIN, END = "<gpuhooks", "gpuhooks>"

# For each line on its input, it sends the running records in the job's folder $1, if they have
# changed. It is in shell, because its memory counts against the job's limit. Any other status
# than 0 would mark the job as having a failed step. srun mixes long lines, so base64 folds them.
# The signals of `sbatch --signal` and `scancel --signal` reach every step, and are not for us.
SCRIPT = f"""\
trap 'exit 0' PIPE TERM
trap '' HUP INT QUIT ABRT USR1 USR2 ALRM XCPU
exec 2>/dev/null
printf {NAME} >/proc/self/comm
sent=nothing
while read -r _; do
    dates=$(stat -c %y "$1"/*."$SLURMD_NODENAME"/totals.json)
    [ "$dates" != "$sent" ] || continue
    sent=$dates
    echo '{BEGIN}'
    for record in "$1"/*."$SLURMD_NODENAME"; do
        [ -e "$record/totals.json" ] || continue
        cat /proc/sys/kernel/random/boot_id /proc/uptime \\
            "$record/summary.json" "$record/totals.json" "$record/slurm.json"
        echo
    done | base64 -w 500
    echo '{END}'
done
exit 0
"""
