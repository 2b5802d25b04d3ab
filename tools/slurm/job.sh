# shellcheck shell=bash
# What the templates share. One may set `step_options` for srun and a `container` command, and then
# sources this with its own arguments:
#   RECIPE [CONFIG.yaml] [key=value ...]
#
# MEGARL_PYTHON     the interpreter that has megarl (python)
# MEGARL_PROCESSES  processes on each node (one a GPU)
# MEGARL_RESTARTS   how often torchrun restarts failed workers, which then resume (2)
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch TEMPLATE RECIPE [CONFIG.yaml] [key=value ...]" >&2
    exit 2
fi
recipe=$1
shift
python=${MEGARL_PYTHON:-python}
declare -a step_options container

# Slurm sends this to the batch shell alone, ahead of the time limit. In the step it would kill torchrun.
time_is_up=false
trap 'time_is_up=true' USR1

inside() {
    srun --nodes=1 --ntasks=1 "${step_options[@]}" "${container[@]}" "$@"
}

# This also refuses a mistyped key before anything else starts.
run_dir=$(inside "$python" -c '
import sys, megarl
try:
    print(megarl.load_config(sys.argv[1:]).run.dir)
except megarl.UserError as error:
    sys.exit(f"error: {error}")' "$@" | tail -n 1)
run_dir=${run_dir/#\~/$HOME}
mkdir -p "$run_dir"
rm -f "$run_dir/stop"

# A folder that the container does not mount would take the checkpoints with it when the job ends.
probe=$(mktemp "$run_dir/.probe-XXXXXX")
inside test -e "$probe" || unseen=true
rm "$probe"
if ${unseen:-false}; then
    echo "error: the job does not see $run_dir; mount it at the same path with MEGARL_MOUNTS" >&2
    exit 2
fi

newest_checkpoint() {
    compgen -G "$run_dir/checkpoints/step_*[0-9]" | sort | tail -n 1 || true
}
resumed_from=$(newest_checkpoint)

# A node's name need not resolve, but its NodeAddr does.
addresses=()
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    addresses+=("$(scontrol show node "$node" | grep -oP 'NodeAddr=\K\S+')")
done
export MEGARL_ADDRESSES=${addresses[*]}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800} # else 30 s to save after SIGTERM

# torchrun would find its own address and the rendezvous host by name, so each node is told.
# shellcheck disable=SC2016
launcher='addresses=($MEGARL_ADDRESSES)
    exec "$0" -m torch.distributed.run --local-addr "${addresses[SLURM_NODEID]}" \
        --rdzv-conf "is_host=$((SLURM_NODEID == 0))" "$@"'

srun --ntasks-per-node=1 --kill-on-bad-exit "${step_options[@]}" "${container[@]}" \
    bash -c "$launcher" "$python" \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${MEGARL_PROCESSES:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "${addresses[0]}:$((20000 + SLURM_JOB_ID % 10000))" \
    --rdzv-id "$SLURM_JOB_ID" --max-restarts "${MEGARL_RESTARTS:-2}" \
    -m "megarl.recipes.$recipe" "$@" &
step=$!

requeue() {
    if [[ $(newest_checkpoint) == "$resumed_from" ]]; then
        echo "error: no new checkpoint was saved, so the job is not requeued;" \
            "check --time, --signal and checkpoint.every" >&2
        exit 1
    fi
    echo "Requeueing."
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
}

while kill -0 "$step" 2>/dev/null; do
    if $time_is_up && [[ -z ${deadline:-} ]]; then
        echo "The time limit is near. Stopping at the next step."
        touch "$run_dir/stop"
        deadline=$(($(date +%s --date "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %e)") - 60))
    fi
    # Slurm does not requeue a job that reaches its limit, so a step that is too slow is given up.
    if [[ -n ${deadline:-} ]] && (($(date +%s) > deadline)); then requeue; fi
    sleep 1
done
wait "$step"
if $time_is_up && [[ $(<"$run_dir/status") == stopped ]]; then requeue; fi
