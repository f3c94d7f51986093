"""What the TaskProlog's and the TaskEpilog's launchers do.

The TaskProlog may run inside a container, with dash, bash or BusyBox's ash, and with no other
program, no /proc and no /dev. It reads the lines that node/control/verdict.py prepares, and prints
what entry/task_prolog.py would. Nothing that it reads is ever run or evaluated.
"""

from __future__ import annotations

from gpuhooks.entry.main import STOP
from gpuhooks.entry.task_prolog import CLOCK_CONFLICT, UNFINISHED, key_of
from gpuhooks.system.layout import REFUSAL_TOLD

_WHICH_STEP = r"""
    # A script that was submitted from a step of another job has that step's id.
    parent=
    read -r parent 2>&- </proc/$PPID/cmdline
    case $parent in slurmstepd:*.batch]*) step= ;; *) step=$SLURM_STEP_ID ;; esac
"""
_TASK_EPILOG = r"""
@WHICH_STEP@
    [ -z "$step" ] || return 0
    set -- "$state"/verdicts/"$SLURM_JOB_ID".*
    [ -r "$1" ] || return 0
    @COMMAND@ "$root" "$SLURMD_NODENAME" 3>&2 >/dev/null 2>&1
"""

_TASK_PROLOG = r"""
    set -- "$state"/verdicts/"$SLURM_JOB_ID".*
    [ -e "$1" ] || return 0 # not -r, for which BusyBox would overlook the file's ACL
    case $CUDA_MPS_PIPE_DIRECTORY in */run/gpuhooks/*) inherited=1 ;; *) inherited= ;; esac
@WHICH_STEP@
@READ@
@NUMBER@
@WAIT@
@TELL@
    read_verdicts "$@" || return 0
    if [ -n "$pending$unprepared" ]; then
        { SLURM_STEP_ID=$step @COMMAND@ "$root" "$SLURMD_NODENAME" 2>/dev/null; } 2>&-
        case $? in 0) return 0 ;; @STOP@) return @STOP@ ;; esac
        # There is no Python here, as in a container.
        wait_for_verdicts || return 0
    fi
    set -f
    tell_refusal && return @STOP@
    tell_notices
    tell_variables
    return 0
"""

# $notices and $parts are tables, with a line for each notice and for each of the job's components.
# Their columns are parted by |, which the Prolog has escaped in all text.
_READ = r"""
    nl='
'
    # This fails if there is nothing to tell the task, which is the usual case.
    read_verdicts() {
        pending= awaits_task= unprepared= refusals= notices= parts= older=
        numbered= own= own_reachable= confined= lacks_files= renders=
        components=$#
        if [ -n "$step" ]; then listed=$SLURM_STEP_GPUS; else listed=$SLURM_JOB_GPUS; fi
        names=${CUDA_VISIBLE_DEVICES-$listed} is_named=${CUDA_VISIBLE_DEVICES+set}
        case $SLURMD_TRES_FREQ in *gpu:*) gpu_freq=1 ;; *) gpu_freq=$SLURM_GPU_FREQ ;; esac
        for file; do
            claim=${file##*/} quiet=
            claim=${claim#*.}
            read_verdict 2>&- <"$file"
            [ "$components$quiet$inherited$gpu_freq" != 1quiet ] || return 1
        done
    }
    read_verdict() {
        read -r verdict
        case $verdict in '{"format":1,'*',"quiet":true'[,}]*)
            quiet=quiet
            [ "$components$inherited$gpu_freq" != 1 ] || return
        esac
        case $verdict in '{"format":1,'*',"task":[') ;; *) read_unprepared; return ;; esac
        number=0 reasons= waits= allocated= hidden= pipes= mps= exports=
        while read kind word text; do
            text=${text%'",'}
            case ${kind#'"'} in
            own | other) [ -z "$names" ] || number_device "${kind#'"'}" "$word" "$text" ;;
            pending) waits=1; [ "$word" -le "${pending:-0}" ] || pending=$word deadline=$text ;;
            required) reasons="$text: @UNFINISHED@\n" ;;
            refusal) reasons="$reasons$text\n" ;;
            notice) notices="$notices$claim|job|$word|$text$nl" ;;
            node-notice) notices="$notices$claim|node|$word|$text$nl" ;;
            locks-clocks)
                [ -z "$gpu_freq" ] ||
                    notices="$notices$claim|job|@CONFLICT_KEY@|print gpuhooks: @CONFLICT@$nl" ;;
            rocm)
                renders="$renders|$nl"
                [ -z "${ROCR_VISIBLE_DEVICES+set}" ] || names=$ROCR_VISIBLE_DEVICES is_named=set ;;
            render) renders="$renders$word|$text$nl" ;;
            positions) positions=$word ;;
            allocated) allocated=$text ;;
            hidden) hidden=$text ;;
            export)
                case $word in
                CUDA_MPS_PIPE_DIRECTORY) pipes=$text ;;
                GPUHOOKS_MPS) mps=$text ;;
                CUDA_VISIBLE_DEVICES) ;;
                *) exports="${exports}export $word=$text\n" ;;
                esac ;;
            end*)
                [ -z "$reasons" ] || refusals=${refusals:-$claim|$reasons}
                parts="$parts $allocated | $hidden |$pipes|$mps|$exports|$nl"
                # The Prolog's worker waits to hear that the job's namespace is ready.
                [ -z "$waits" ] || [ -z "$pipes" ] || awaits_task=$claim
                return ;;
            esac
        done
        unprepared=1
    }
    # Without Python, an earlier release's refusal still counts, and so does its MPS daemon.
    read_unprepared() {
        unprepared=1
        case $verdict in '{"format":1,'*) ;; '{"format":'*)
            older="${older}print gpuhooks: $file has a format that needs a newer gpuhooks$nl"
            return
        esac
        case $verdict in *'"state":"refused"'* | *'"state":"pending","required":true'*)
            refusals="$claim|print gpuhooks: the job's request is refused: see gpuhooks report\n"
        esac
        case $verdict in *'"CUDA_MPS_PIPE_DIRECTORY":"'*)
            text=${verdict#*'"CUDA_MPS_PIPE_DIRECTORY":"'}
            text=${text%%'"'*}
            older="${older}export CUDA_MPS_PIPE_DIRECTORY=$state/mps/${text##*/}$nl"
        esac
        case ${CUDA_VISIBLE_DEVICES:+$verdict} in *'"CUDA_VISIBLE_DEVICES":"'*)
            text=${verdict#*'"CUDA_VISIBLE_DEVICES":"'}
            older="${older}export CUDA_VISIBLE_DEVICES=${text%%'"'*}$nl"
        esac
    }
"""

_NUMBER = r"""
    # BusyBox's test -r looks at a file's mode, and does not ask the cgroup as dash and bash do.
    # Of the three, only dash has no `let`.
    busybox=
    [ -n "$BASH_VERSION" ] || ! PATH=/dev/null let 1 2>&- || busybox=1
    # Slurm numbers a task's devices from 0 among those that its cgroup lets it open.
    number_device() { # own or other, POSITION=UUID, file
        case $3 in *\\*) set -- "$1" "$2" "$(printf %b "$3")" ;; esac
        [ "$positions" = 0 ] || { [ -z "$busybox" ] && [ "$3" != - ] && [ -e "$3" ]; } ||
            lacks_files=1
        [ "$1" = other ] || case "$own " in *" ${2%%=*}="*) ;; *) own="$own $2" ;; esac
        if [ "$3" != - ] && ! may_open "$1" "$3"; then confined=1; return; fi
        [ "$1" = other ] || own_reachable="$own_reachable ${2#*=}"
        [ "${2#*=}" = - ] || numbered="$numbered $number=${2#*=}"
        number=$((number + 1))
    }
    may_open() {
        [ -r "$2" ] || return
        # To open a GPU wakes it, so that is only done to the job's own, and if there is a choice.
        [ "$busybox$1" = 1own ] || return 0
        case $is_named:$names in :* | set:0*) ;; *) return 0 ;; esac
        count , "$names,"
        [ "$components $count" = "1 $positions" ] || opens "$2"
    }
    opens() { case $(true 2>&1 <"$1") in *'not permitted'*) return 1 ;; esac; }
    count() { set -f; IFS=$1; set -- $2; unset IFS; count=$#; }
    # The UUIDs of the task's GPUs, in $given. One that the Prolog could not identify is a dash.
    find_given() {
        given= table=$numbered only=
        case $lacks_files:$names in
        *:) return ;;
        1:[0-9]*)
            # Some devices are not to be seen, so this goes by the job's own.
            table=$own only=$own_reachable
            count , "$names,"; named=$count
            count ' ' "$own_reachable"
            [ $named != $count ] || { given=$own_reachable; return; }
            count ' ' "$own"
            if [ $named = $count ]; then
                names=
                for pair in $own; do names=${names:+$names,}${pair%%=*}; done
            else
                count , "${listed:+$listed,}"
                [ $named != $count ] || names=$listed
            fi ;;
        *)
            if [ "$confined$is_named" = 1 ]; then
                for pair in $numbered; do given="$given ${pair#*=}"; done
                return
            fi ;;
        esac
        IFS=,; set -- $names; unset IFS
        for name; do
            case $name in '' | *[!0-9A-Za-z/-]*) continue ;; esac
            for pair in $table; do
                case $pair in "$name"=*) name=${pair#*=}; break ;; esac
            done
            case "${only:- $name} " in *" $name "*) given="$given $name" ;; esac
        done
    }
"""

_WAIT = r"""
    # It also counts the time itself, since a container may have no /proc/uptime, or a made-up one.
    wait_for_verdicts() {
        waited_for=
        while [ -n "$pending" ]; do
            [ "$pending" = "$waited_for" ] || waited_ms=0 waited_for=$pending
            uptime=0.00 spin_ms=25
            read -r uptime text 2>&- </proc/uptime && spin_ms=2
            [ "${uptime%.*}${uptime#*.}" -lt "$pending" ] || return 0
            [ $waited_ms -le "${deadline}000" ] || return 0
            [ -z "$awaits_task" ] || first_to "$awaits_task" shm '?'
            if sleep 0.1 2>&-; then
                waited_ms=$((waited_ms + 100))
            else
                count=20000
                while [ $count != 0 ]; do count=$((count - 1)); done
                waited_ms=$((waited_ms + spin_ms))
            fi
            set +f
            read_verdicts "$state"/verdicts/"$SLURM_JOB_ID".* || return
        done
    }
"""

_TELL = r"""
    # Whether no task on this node has left this file before.
    first_to() { # claim, name, text
        [ ! -e "$state/drop/$1/$2" ] || return
        set -C
        umask 077
        printf %s "$3" 2>&- >"$state/drop/$1/$2" || [ ! -e "$state/drop/$1/$2" ]
    }
    # Once a node, and again for each later step, or it would fail with no word.
    tell_refusal() {
        [ -n "$refusals" ] || return
        first_to "${refusals%%|*}" @REFUSAL_TOLD@
        ! first_to "${refusals%%|*}" "@REFUSAL_TOLD@-$step" || printf %b "${refusals#*|}"
    }
    tell_notices() {
        told= in_step_of_script=
        # The batch script's start passes on to its steps what it has printed.
        case $GPUHOOKS_TOLD in "$SLURM_JOB_ID" | "$SLURM_JOB_ID":*)
            in_step_of_script=1 told=${GPUHOOKS_TOLD#"$SLURM_JOB_ID"}
        esac
        IFS=$nl; set -- $notices; unset IFS
        for row; do
            IFS='|'; set -- $row; unset IFS
            [ "$2$in_step_of_script" != job ] || [ "${SLURM_PROCID-0}" = 0 ] || continue
            case $told in *"$3"*) continue ;; esac
            told=$told,$3
            ! first_to "$1" "told-$3" || printf '%b\n' "$4"
        done
        [ -z "$told" ] || [ -n "$in_step_of_script" ] ||
            printf '%s\n' "export GPUHOOKS_TOLD=$SLURM_JOB_ID:$told"
    }
    tell_variables() {
        find_given
        shown= restrict= pipes= mps= exports=
        IFS=$nl; set -- $parts; unset IFS
        for row; do
            IFS='|'; set -- $row; unset IFS
            for uuid in $given; do
                case $uuid in -) continue ;; esac
                case $1 in *" $uuid "*) ;; *) continue ;; esac
                case $2 in *" $uuid "*) ;; *) shown=${shown:+$shown,}$uuid ;; esac
                pipes=${3:-$pipes} mps=${4:-$mps} exports=${5:-$exports}
                # An MPS daemon numbers the GPUs in its own way, so its clients need UUIDs too.
                [ "$2$pipes" = '  ' ] || restrict=1
            done
        done
        visible=$shown
        if [ -n "$shown" ] && [ -n "$mps" ]; then # a daemon for each GPU, and a client has one
            visible=${shown%%,*} restrict=1
            pipes=$mps/${visible%"${visible#????????????}"}
        fi
        # sbatch passes on the variables of the job that it was run in, and so that job's daemon.
        [ -z "$inherited" ] || [ -n "$pipes" ] || echo unset CUDA_MPS_PIPE_DIRECTORY
        [ -z "$inherited" ] || [ -n "$mps" ] || echo unset GPUHOOKS_MPS
        [ -z "$pipes" ] || printf 'export CUDA_MPS_PIPE_DIRECTORY=%b\n' "$pipes"
        [ -z "$mps" ] || printf 'export GPUHOOKS_MPS=%b\n' "$mps"
        printf %b%s "$exports" "$older"
        case $restrict:$renders in
        1:) echo "export CUDA_VISIBLE_DEVICES=$visible" ;;
        1:*) tell_rocm ;;
        esac
        case ${GPUHOOKS_GPUS+ GPUHOOKS_SIMULATOR=}$exports in *' GPUHOOKS_SIMULATOR='*)
            echo "export GPUHOOKS_GPUS=$shown"
        esac
    }
    # ROCm numbers the GPUs that a process can open. The other variables index what ROCR leaves.
    tell_rocm() {
        table= chosen= in_order=
        IFS=$nl; set -- $renders; unset IFS
        for row; do
            [ "$row" != '|' ] || { number=0; continue; }
            file=${row#*|}
            case $file in *\\*) file=$(printf %b "$file") ;; esac
            [ "$file" = - ] || { [ -r "$file" ] && { [ -z "$busybox" ] || opens "$file"; }; } ||
                continue
            table="$table ${row%%|*}=$number"
            number=$((number + 1))
        done
        number=0
        IFS=,; set -- $shown; unset IFS
        for uuid; do
            case $table in *" $uuid="*) ;; *) continue ;; esac
            text=${table#*" $uuid="}
            chosen=${chosen:+$chosen,}${text%% *} in_order=${in_order:+$in_order,}$number
            number=$((number + 1))
        done
        echo "export ROCR_VISIBLE_DEVICES=$chosen"
        for name in ${HIP_VISIBLE_DEVICES+HIP_VISIBLE_DEVICES} \
            ${CUDA_VISIBLE_DEVICES+CUDA_VISIBLE_DEVICES} ${GPU_DEVICE_ORDINAL+GPU_DEVICE_ORDINAL}
        do echo "export $name=$in_order"; done
    }
"""


def task_prolog(command: str) -> str:
    return _filled(
        _TASK_PROLOG,
        READ=_READ,
        NUMBER=_NUMBER,
        WAIT=_WAIT,
        TELL=_TELL,
        UNFINISHED=UNFINISHED,
        CONFLICT=CLOCK_CONFLICT,
        CONFLICT_KEY=key_of(CLOCK_CONFLICT),
        REFUSAL_TOLD=REFUSAL_TOLD,
        STOP=str(STOP),
        WHICH_STEP=_WHICH_STEP,
        COMMAND=command,
    )


def task_epilog(command: str) -> str:
    return _filled(_TASK_EPILOG, WHICH_STEP=_WHICH_STEP, COMMAND=command)


def _filled(script: str, **parts: str) -> str:
    """str.format would need each of the shell's braces twice."""
    for name, part in parts.items():
        script = script.replace(f"@{name}@", part.strip("\n"))
    return script.lstrip("\n")
