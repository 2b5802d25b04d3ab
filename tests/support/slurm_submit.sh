#!/usr/bin/env bash
# Submits with these arguments and waits for the job. With RUN_DIR set, the job is brought near its time
# limit once it has logged a step, and gets 3 more steps to run when it has been requeued.
set -euo pipefail
job=$(sbatch --parsable --gres=none "$@")

if [[ -n ${RUN_DIR:-} ]]; then
    until [[ -s $RUN_DIR/metrics.jsonl || -z $(squeue -h) ]]; do sleep 0.5; done
    scontrol update "JobId=$job" TimeLimit=20
    until [[ $(squeue -h -o %T) != RUNNING ]]; do sleep 0.5; done
    echo "train: {steps: $(($(wc -l <"$RUN_DIR/metrics.jsonl") + 3))}" >"$RUN_DIR/../steps.yaml"
    until [[ $(squeue -h -o %T) != COMPLETING ]]; do sleep 0.5; done
    scontrol update "JobId=$job" TimeLimit=120
fi
until [[ -z $(squeue -h) ]]; do
    # A requeued job would wait for two minutes. Within the second of its requeue, a node refuses it as revoked.
    if [[ $(squeue -h -o %r) == BeginTime ]]; then
        sleep 2
        scontrol update "JobId=$job" StartTime=now || true
    fi
    sleep 0.5
done
scontrol show job "$job"
