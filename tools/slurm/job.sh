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

# This also refuses a mistyped key before anything else starts.
run_dir=$(srun --nodes=1 --ntasks=1 "${step_options[@]}" "${container[@]}" "$python" -c '
import sys, megarl
try:
    print(megarl.load_config(sys.argv[1:]).run.dir)
except megarl.UserError as error:
    sys.exit(f"error: {error}")' "$@" | tail -n 1)
run_dir=${run_dir/#\~/$HOME}
mkdir -p "$run_dir"
rm -f "$run_dir/stop"

ask_to_stop() {
    time_is_up=true
    echo "The time limit is near. Stopping at the next step."
    touch "$run_dir/stop"
}
trap ask_to_stop USR1
if $time_is_up; then ask_to_stop; fi

# A node's name need not resolve, but its NodeAddr does.
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=$(scontrol show node "${nodes%%$'\n'*}" | grep -oP 'NodeAddr=\K\S+')
port=$((20000 + SLURM_JOB_ID % 10000))

# torchrun recognises the rendezvous host by name, which fails where names and addresses differ.
# shellcheck disable=SC2016
launcher='exec "$0" -m torch.distributed.run --rdzv-conf "is_host=$((SLURM_NODEID == 0))" "$@"'

srun --ntasks-per-node=1 --kill-on-bad-exit "${step_options[@]}" "${container[@]}" \
    bash -c "$launcher" "$python" \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${MEGARL_PROCESSES:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$address:$port" --local-addr "$address" \
    --rdzv-id "$SLURM_JOB_ID" --max-restarts "${MEGARL_RESTARTS:-2}" \
    -m "megarl.recipes.$recipe" "$@" &
step=$!

# A trapped signal ends `wait` early, so wait again for as long as the step lives.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

if $time_is_up && ((status == 0)) && [[ $(<"$run_dir/status") == stopped ]]; then
    echo "Requeueing."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
