"""What the TaskProlog's and the TaskEpilog's launchers do. They may run inside a container."""

from __future__ import annotations

from gpuhooks.entry.main import STOP

_WHICH_STEP = """\
    # A script that was submitted from a step of another job has that step's id.
    read -r parent 2>/dev/null </proc/$PPID/cmdline
    case $parent in slurmstepd:*.batch]*) step= ;; *) step=$SLURM_STEP_ID ;; esac
"""
_TASK_PROLOG = """\
    set -- "$state"/verdicts/"$SLURM_JOB_ID".*
    [ -r "$1" ] || return 0
    case $CUDA_MPS_PIPE_DIRECTORY in */run/gpuhooks/*) inherited=1 ;; *) inherited= ;; esac
    # Mostly there is nothing to tell a task.
    if [ "$#$inherited$SLURM_GPU_FREQ$SLURMD_TRES_FREQ" = 1 ] && read -r verdict <"$1"; then
        case $verdict in '{{"format":1,'*',"quiet":true'[,}}]*) return 0 ;; esac
    fi
{which_step}\
    SLURM_STEP_ID=$step {command} "$root" "$SLURMD_NODENAME" 2>/dev/null
    case $? in 0) return 0 ;; {stop}) return {stop} ;; esac
    # No Python here, as in a container. A refusal still counts, and so does the job's MPS daemon.
    [ -z "$inherited" ] || echo unset CUDA_MPS_PIPE_DIRECTORY
    for file; do
        read -r verdict <"$file" || continue
        case $verdict in '{{"format":1,'*) ;; '{{"format":'*)
            echo "print gpuhooks: $file has a format that needs a newer gpuhooks, so it is ignored"
            continue
        esac
        case ${{verdict#*'"state":'}} in '"refused"'* | '"pending","required":true'*)
            echo "print gpuhooks: the job's request is refused: see gpuhooks report"
            return {stop}
        esac
        case $verdict in *'"CUDA_MPS_PIPE_DIRECTORY":"'*)
            pipes=${{verdict#*'"CUDA_MPS_PIPE_DIRECTORY":"'}}
            pipes=${{pipes%%'"'*}}
            printf 'export CUDA_MPS_PIPE_DIRECTORY=%s\\n' "$state/mps/${{pipes##*/}}"
        esac
        case $verdict in *'"CUDA_VISIBLE_DEVICES":"'*)
            gpu=${{verdict#*'"CUDA_VISIBLE_DEVICES":"'}}
            gpu=${{gpu%%'"'*}}
            [ -z "$CUDA_VISIBLE_DEVICES" ] || echo "export CUDA_VISIBLE_DEVICES=$gpu"
        esac
    done
"""
_TASK_EPILOG = """\
{which_step}\
    [ -z "$step" ] || return 0
    set -- "$state"/verdicts/"$SLURM_JOB_ID".*
    [ -r "$1" ] || return 0
    {command} "$root" "$SLURMD_NODENAME" 3>&2 >/dev/null 2>&1
"""


def task_prolog(command: str) -> str:
    return _TASK_PROLOG.format(command=command, stop=STOP, which_step=_WHICH_STEP)


def task_epilog(command: str) -> str:
    return _TASK_EPILOG.format(command=command, which_step=_WHICH_STEP)
