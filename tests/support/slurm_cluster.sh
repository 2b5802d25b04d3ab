#!/usr/bin/env bash
# Runs a command beside a real two-node Slurm cluster whose state is in the folder $1.
# Start it in network and process namespaces of its own: all is on loopback, and ends with it.
set -euo pipefail
state=$1
shift
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mkdir -p "$state"/{saved,spool}
mungekey --create --keyfile "$state/key"
munged --force --key-file "$state/key" --socket "$state/munge" --pid-file "$state/munge.pid" \
    --log-file "$state/munge.log" --seed-file "$state/seed"

export SLURM_CONF=$state/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmUser=root
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthInfo=socket=$state/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SlurmdParameters=config_overrides
StateSaveLocation=$state/saved
SlurmdSpoolDir=$state/spool/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
SlurmctldLogFile=$state/controller.log
SlurmdLogFile=$state/%n.log
NodeName=DEFAULT CPUs=2 RealMemory=4000
NodeName=a NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17001
NodeName=b NodeHostname=$(hostname -s) NodeAddr=127.0.0.2 Port=17002
PartitionName=all Nodes=a,b Default=YES
CONF
slurmctld
slurmd -N a
slurmd -N b
"$@"
