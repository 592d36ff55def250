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

STOPPED=75         # the ranks saved and stopped early
SIGNALLED_EARLY=138 # the warning came before they could catch it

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

# A task for each GPU, unless the job says how many tasks it wants.
gpus=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
if [[ -n ${SLURM_NTASKS_PER_NODE:-} || ${SLURM_NTASKS:-0} -le $SLURM_JOB_NUM_NODES ]]; then
    per_node=${SLURM_NTASKS_PER_NODE:-${gpus##*:}}
    options+=("--ntasks=$((SLURM_JOB_NUM_NODES * per_node))" "--ntasks-per-node=$per_node")
fi

if [[ -z ${MASTER_ADDR:-} ]]; then # a node's name need not be a host name
    first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    MASTER_ADDR=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
fi
export MASTER_ADDR

trap : TERM USR1 # the ranks get these too, and this shell must outlive their save
# A rank that has saved exits non-zero, and the others must be left to finish.
srun --distribution=block --cpu-bind=none --kill-on-bad-exit=0 --wait=0 ${options[@]+"${options[@]}"} \
    ${container[@]+"${container[@]}"} "$program" train "$@"
status=$?

job=$(scontrol --oneliner show job "$SLURM_JOB_ID")
if [[ $status != 0 && $job == *" Reason=TimeLimit "* ]]; then
    status=$STOPPED
elif [[ $status != "$STOPPED" && $status != "$SIGNALLED_EARLY" || $job != *" JobState=RUNNING "* ]]; then
    exit "$status" # finished, failed or cancelled; or pre-empted, and requeued by Slurm itself
fi
if ((${SLURM_RESTART_COUNT:-0} >= ${MEGAPLATO_MAX_REQUEUES:-100})); then
    echo "The job has reached MEGAPLATO_MAX_REQUEUES. Submit it again to go on." >&2
else
    echo "Requeuing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
