#!/usr/bin/env bash
# sbatch --nodes=32 --gpus-per-node=8 --time=24:00:00 launchers/pretrain.sbatch +experiment=plato_xl
# docs/clusters.md explains the variables that this reads. Options on sbatch's command line overrule those below.
#SBATCH --job-name=megaplato
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300
set -uo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "Submit this script with sbatch." >&2
    exit 2
fi

read -ra container <<<"${MEGAPLATO_CONTAINER:-}"
read -ra options <<<"${MEGAPLATO_SRUN_OPTIONS:-}"
program=megaplato
if [[ -z ${container[*]:-} && ${options[*]:-} != *--container* ]] && ! command -v megaplato >/dev/null; then
    program=$PWD/.venv/bin/megaplato
    if [[ ! -x $program ]]; then
        echo "There is no megaplato on PATH or in .venv. Activate its environment, or set MEGAPLATO_CONTAINER." >&2
        exit 2
    fi
fi

# A task for each GPU, unless the job says how many it wants. One a node is only what torchrun would want.
# --gpus-per-task hides the node's other GPUs from a task, unless it comes with --gpu-bind=none. NCCL must see them.
gpus=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
if [[ -n ${SLURM_GPUS_PER_TASK:-} ]]; then
    options+=(--gpu-bind=none)
elif [[ -n ${SLURM_NTASKS_PER_NODE:-} || ${SLURM_NTASKS:-0} -gt $SLURM_JOB_NUM_NODES ]]; then
    : # srun knows
elif [[ -n ${SLURM_GPUS:-} ]]; then
    options+=("--ntasks=${SLURM_GPUS##*:}" --gpus-per-task=1 --gpu-bind=none)
else
    options+=("--ntasks=$((SLURM_JOB_NUM_NODES * ${gpus##*:}))" "--ntasks-per-node=${gpus##*:}")
fi
unset RANK SLURM_PTY_PORT # of the shell that submitted the job

if [[ -z ${MASTER_ADDR:-} ]]; then # a node's name need not be a host name
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
fi
export MASTER_ADDR

# The run writes to these files. A container sees the working directory, but not /tmp.
saved=$(mktemp ".megaplato-saved-$SLURM_JOB_ID-XXXX" 2>/dev/null || mktemp)   # a line for each checkpoint
faults=$(mktemp ".megaplato-faults-$SLURM_JOB_ID-XXXX" 2>/dev/null || mktemp) # "retry", "avoid NODE" or "diverged"
export MEGAPLATO_SAVED_FILE=$saved MEGAPLATO_FAULT_FILE=$faults

# How many attempts in a row have ended in a fault before they saved. The count waits in a file for the next attempt.
count_file=.megaplato-fruitless-$SLURM_JOB_ID
fruitless=$(cat "$count_file" 2>/dev/null || echo 0)
rm -f "$count_file"
trap 'rm -f "$saved" "$faults"' EXIT

# Passes the log on, with one copy of an error that every rank prints.
relay() {
    local line error=
    while IFS= read -r line || [[ -n $line ]]; do
        [[ -n $error && $line == "$error" ]] || printf '%s\n' "$line"
        [[ $line == "error: "* ]] && error=$line
    done
    return 0
}

job_has() {
    [[ $(scontrol --oneliner show job "$SLURM_JOB_ID") =~ \ $1 ]]
}

# Prints the nodes of one of the job's lists, a line each.
nodes_in() {
    local list
    list=$(scontrol show job "$SLURM_JOB_ID" | sed -n "s/.* $1=\([^ (]*\).*/\1/p" | head -n 1)
    [[ -z $list ]] || scontrol show hostnames "$list"
}

# Prints the job's excluded nodes, with each one that the run has named and that the job can do without.
nodes_to_avoid() {
    local node avoided usable
    avoided=$(nodes_in ExcNodeList)
    usable=$(sinfo --noheader --Node --format='%N %t' --partition="$SLURM_JOB_PARTITION" |
        awk '$2 ~ /^(idle|alloc|mix|comp|plnd)[^*]*$/ {print $1}' | sort -u)
    while read -r node; do
        if (($(grep -cvxF -e "$avoided" -e "$node" <<<"$usable") < SLURM_JOB_NUM_NODES)); then
            echo "The job cannot avoid $node, since its partition has no node to spare." >&2
        elif nodes_in ReqNodeList | grep -qxF "$node"; then
            echo "The job cannot avoid $node, since its --nodelist asks for it." >&2
        else
            echo "The job will avoid $node." >&2
            avoided+=$'\n'$node
        fi
    done < <(sed -n 's/^avoid //p' "$faults" | awk '!seen[$0]++')
    grep . <<<"$avoided" | paste -sd ,
}

requeue() {
    local avoided
    if ((${SLURM_RESTART_COUNT:-0} >= ${MEGAPLATO_MAX_REQUEUES:-100})); then
        echo "The job has reached MEGAPLATO_MAX_REQUEUES. Submit it again to go on." >&2
    else
        echo "Requeuing job $SLURM_JOB_ID." >&2
        trap '' TERM # which the requeuing itself sends
        grep -q '^avoid ' "$faults" && avoided=$(nodes_to_avoid)
        scontrol requeue "$SLURM_JOB_ID"
        # Slurm takes this only from a job that is waiting, and gives this shell a few seconds before it kills it.
        [[ -z ${avoided:-} ]] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$avoided"
    fi
}

# At the time limit, this shell may be killed before the ranks have ended.
trap '[[ -s $saved ]] && job_has Reason=TimeLimit && requeue' TERM
trap : USR1
(
    trap '' TERM USR1
    # --kill-on-bad-exit: a rank that has saved exits non-zero, and the others must be left to finish.
    # --wait: ranks leave together, so any that stay much longer are waiting for one that has died.
    srun --distribution=block --cpu-bind=none --kill-on-bad-exit=0 --wait=120 ${options[@]+"${options[@]}"} \
        ${container[@]+"${container[@]}"} "$program" train "$@" 2>&1 | relay
) &
until wait $!; status=$?; ! kill -0 $! 2>/dev/null; do :; done # a signal ends a wait early

# Finished; cancelled; or requeued already, by Slurm or above.
if ((status == 0)) || ! job_has '(JobState=RUNNING|Reason=TimeLimit)'; then
    exit "$status"
fi
# Each attempt must get further than the last, so that nothing fails for ever.
if grep -qx diverged "$faults"; then
    echo "The run has diverged, and a restart would not help." >&2
elif [[ -s $saved ]] || job_has 'PreemptTime=[0-9]'; then
    requeue
elif grep -qx retry "$faults"; then
    if ((fruitless < 3)); then
        echo $((fruitless + 1)) >"$count_file"
        requeue
    else
        echo "Four attempts in a row have ended in a fault before they saved anything, so the job ends." >&2
    fi
elif [[ $status =~ ^(75|138|143)$ ]]; then # stopped, or signalled before it could catch that
    if ((${SLURM_RESTART_COUNT:-0} < 2)); then
        requeue
    else
        echo "The job was stopped before it had saved anything. Give it more --time, or a later --signal." >&2
    fi
fi
exit "$status"
