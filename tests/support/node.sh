#!/usr/bin/env bash
# Prepares the namespaces of a Kubernetes node, so that it changes nothing on this machine, and runs a command.
# Usage: unshare --mount --net --pid ... node.sh FOLDER COMMAND...
set -euo pipefail
folder=$1
shift

mount --make-rprivate /
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi # crun refuses hybrid cgroups
for cgroup in $(findmnt --types cgroup,cgroup2 --noheadings --list --output TARGET); do
    mount -o remount,bind,ro "$cgroup"
done
for place in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$place"; done

# kubelet would write these, and they are the whole machine's.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

# There is no default route, so a pod reaches only other pods, DNS and the API server.
hostname node
ip link set lo up
ip address add 10.96.0.1/32 dev lo
ip link add pods address 02:00:0a:58:00:01 type bridge
ip address add 10.88.0.1/16 dev pods
ip link set pods up
echo 'nameserver 10.88.0.1' >"$folder/resolv.conf"
mount --bind "$folder/resolv.conf" /etc/resolv.conf

"$@" <&0 &
wait $! # as the first process here, this also collects the orphans
