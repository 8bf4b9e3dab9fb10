#!/usr/bin/env bash
# Starts a Slurm of one node on loopback, runs the Slurm tests on it, and stops it.
# It needs root, and Debian's slurm-wlm and munge. With arguments, it runs that command instead.
set -euo pipefail
cd "$(dirname "$0")/../.."

state=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null; wait; rm -rf "$state"' EXIT
export SLURM_CONF="$state/slurm.conf" PROBESTACK_TEST_SLURM=1

cat > "$SLURM_CONF" << END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state/munge.socket
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/node
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
MinJobAge=3600
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
END

mungekey --create --keyfile "$state/munge.key"
munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
    --pid-file "$state/munged.pid" --seed-file "$state/munge.seed" 2> "$state/munged.log" &
until [ -S "$state/munge.socket" ]; do sleep 0.1; done
slurmctld -D 2> "$state/slurmctld.log" &
slurmd -D 2> "$state/slurmd.log" &

if ! timeout 60 sh -c 'until sinfo --noheader --format=%t | grep -qx idle; do sleep 0.5; done'; then
    tail "$state"/*.log
    exit 1
fi

[ $# -gt 0 ] || set -- .venv/bin/pytest tests/cluster/test_slurm.py
"$@"
