# shellcheck shell=bash
# What the templates share. One may set `step_options` for srun and a `container` command, and then
# sources this with its own arguments:
#   RECIPE|SCRIPT.py [CONFIG.yaml] [key=value ...]
#
# MEGARL_PYTHON     the interpreter that has megarl (python)
# MEGARL_PROCESSES  processes on each node (one a GPU)
# MEGARL_RESTARTS   how often torchrun restarts failed workers, which then resume (2)
# MEGARL_REQUEUE    1 requeues a job that run.max_hours has stopped (0)
# MEGARL_CACHE      where each node keeps compiled kernels (/tmp/megarl-UID)
# MEGARL_RENDEZVOUS a shared folder with flock, in which the nodes meet (run.dir)
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch TEMPLATE RECIPE|SCRIPT.py [CONFIG.yaml] [key=value ...]" >&2
    exit 2
fi
if [[ ${MEGARL_REQUEUE:-0} != [01] ]]; then
    echo "error: MEGARL_REQUEUE must be 0 or 1" >&2
    exit 2
fi
program=(-m "megarl.recipes.$1")
if [[ $1 == *.py ]]; then program=("$1"); fi
python=${MEGARL_PYTHON:-python}
declare -a step_options container

# Slurm sends this to the batch shell alone, ahead of the time limit. In the step it would kill torchrun.
time_is_up=false
trap 'time_is_up=true' USR1

inside() {
    srun --nodes=1 --ntasks=1 "${step_options[@]}" "${container[@]}" "$@"
}

# Slurm may bind a task to one core, and all of a node's workers and servers descend from this one task.
on_each_node() {
    srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
        --cpu-bind=none --kill-on-bad-exit "${step_options[@]}" "${container[@]}" "$@"
}

# This runs the program up to its megarl.Run, and so refuses a mistyped key before anything else starts.
run_dir=$(inside "$python" -c '
import sys, megarl
from megarl.trainer.script_config import configuration_of
try:
    print(configuration_of(sys.argv[1], sys.argv[2:]).run.dir)
except megarl.UserError as error:
    sys.exit(f"error: {error}")' "$@" | tail -n 1)
run_dir=${run_dir/#\~/$HOME}
mkdir -p "$run_dir"
rm -f "$run_dir/stop" "$run_dir/stop_reason"

# A folder that the container does not mount would take the checkpoints with it when the job ends.
# This step also has Pyxis unpack the image on every node, which could outlast the rendezvous.
probe=$(mktemp "$run_dir/.probe-XXXXXX")
on_each_node test -e "$probe" || unseen=true
rm "$probe"
if ${unseen:-false}; then
    echo "error: a node does not see $run_dir, or its container did not start;" \
        "all must share that folder, and MEGARL_MOUNTS must mount it at the same path" >&2
    exit 2
fi

newest_checkpoint() {
    compgen -G "$run_dir/checkpoints/step_*[0-9]" | sort | tail -n 1 || true
}
resumed_from=$(newest_checkpoint)

# The nodes meet in a file that only this user can write. A requeued job needs a new one.
meeting=$(mktemp -d "$(realpath --no-symlinks "${MEGARL_RENDEZVOUS:-$run_dir}")/.rendezvous-XXXXXX")
trap 'rm -rf "$meeting"' EXIT

# A node's name need not resolve, but its NodeAddr does.
addresses=()
for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    addresses+=("$(scontrol show node "$node" | grep -oP 'NodeAddr=\K\S+')")
done
export MEGARL_ADDRESSES=${addresses[*]}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800} # else 30 s to save after SIGTERM

export MEGARL_UID=$UID # Pyxis may make everybody root

# These two run on each node, inside the container.
cache_locally() {
    local cache=${MEGARL_CACHE:-${SGLANG_CACHE_DIR:-}}
    if [[ -z $cache ]]; then
        cache=/tmp/megarl-$MEGARL_UID
        # It holds code that will be loaded, so a folder that somebody else made is not used.
        mkdir -m 700 "$cache" 2>/dev/null
        if [[ -L $cache || ! -O $cache ]]; then cache=$(mktemp -d); fi
    fi
    export SGLANG_CACHE_DIR=${SGLANG_CACHE_DIR:-$cache} # also for FlashInfer, DeepGEMM and TileLang
    export SGLANG_JIT_CACHE_DIR=${SGLANG_JIT_CACHE_DIR:-$cache/jit}
    export TVM_FFI_CACHE_DIR=${TVM_FFI_CACHE_DIR:-$cache/tvm-ffi}
    export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$cache/inductor}
    export TORCH_EXTENSIONS_DIR=${TORCH_EXTENSIONS_DIR:-$cache/extensions}
    export CUDA_CACHE_PATH=${CUDA_CACHE_PATH:-$cache/nv}
    if [[ -z ${TRITON_HOME:-} ]]; then export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$cache/triton}; fi
}

start_torchrun() {
    local python=$1 addresses
    shift
    # Each rank holds two sockets for each rank of the job, and Slurm passes on the soft limit
    # of the shell that submitted it, which is often 1,024.
    ulimit -Sn hard
    # torchrun would find its own address by name, so each node is told.
    read -ra addresses <<<"$MEGARL_ADDRESSES"
    # By default a node waits 60 s for a value of the rendezvous, and 600 s for the others. After a failure, those
    # may first spend the whole shutdown timeout on their workers.
    local patience="read_timeout=600,join_timeout=$((TORCH_ELASTIC_SHUTDOWN_TIMEOUT + 600))"
    exec "$python" -m megarl.cli torchrun --local-addr "${addresses[SLURM_NODEID]}" \
        --rdzv-conf "$patience" "$@"
}

launcher="$(declare -f cache_locally start_torchrun); cache_locally; start_torchrun \"\$@\""
on_each_node bash -c "$launcher" megarl "$python" \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${MEGARL_PROCESSES:-gpu}" \
    --rdzv-endpoint "$meeting/store" --rdzv-id "$SLURM_JOB_ID" --max-restarts "${MEGARL_RESTARTS:-2}" \
    "${program[@]}" "${@:2}" &
step=$!

requeue() {
    if [[ $(newest_checkpoint) == "$resumed_from" ]]; then
        echo "error: no new checkpoint was saved, so the job is not requeued;" \
            "check --time, --signal, run.max_hours and checkpoint.every" >&2
        exit 1
    fi
    echo "Requeueing."
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
}

while kill -0 "$step" 2>/dev/null; do
    # A stop file that is already there is the user's, who does not want the job back.
    if $time_is_up && [[ -z ${deadline:-} && -e $run_dir/stop ]]; then time_is_up=false; fi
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
if [[ -n ${deadline:-} && $(<"$run_dir/status") == stopped ]]; then requeue; fi
if [[ ${MEGARL_REQUEUE:-0} == 1 && ! -e $run_dir/stop ]] && grep -qsxF run.max_hours "$run_dir/stop_reason"; then
    requeue
fi
