#!/bin/sh
# Process 1 of a node, in namespaces of its own. When it is killed, every pod and mount goes with it.
# The argument is the node's disk. machine.py has put the configuration there.
set -eu
disk=$1
hostname "$NODE_NAME"

# The kubelet sets these for the whole kernel. It gets plain files in their place, and can write no others.
for folder in vm kernel fs; do
    mount --bind -o ro /proc/sys/$folder /proc/sys/$folder
done
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    cat /proc/sys/$name >"$disk/sysctls/${name##*/}"
    mount --bind "$disk/sysctls/${name##*/}" /proc/sys/$name
done
mount --bind /dev/null /dev/kmsg

# Mounted anew, each hierarchy starts at the node's own cgroup, and so each kubelet has its own /kubepods.
mount -t sysfs -o ro sysfs /sys
if [ -n "$CGROUP_V1" ]; then
    mount -t tmpfs cgroup /sys/fs/cgroup
    for controllers in $CGROUP_V1; do
        mkdir "/sys/fs/cgroup/${controllers#name=}"
        mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/${controllers#name=}"
    done
else
    mount -t cgroup2 cgroup /sys/fs/cgroup
    mkdir /sys/fs/cgroup/init # A cgroup whose children have controllers may hold no process.
    echo $$ >/sys/fs/cgroup/init/cgroup.procs
fi

mount -t overlay -o "lowerdir=/etc,upperdir=$disk/etc,workdir=$disk/work" etc /etc
mount --bind "$disk/manifests" /etc/kubernetes/manifests
mount --bind "$disk/lib" /var/lib
mount --bind "$disk/log" /var/log
mount -t tmpfs run /run
mount --make-rshared /

containerd --config /etc/node/containerd.toml >>/var/log/containerd.log 2>&1 &
if [ ! -e /var/lib/images-imported ]; then
    until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
    ctr --namespace k8s.io images import "$IMAGES"
    while read -r built known_as; do
        ctr --namespace k8s.io images tag "$built" "$known_as"
    done </etc/node/image-names
    touch /var/lib/images-imported
fi
# As under systemd. A kubelet that finds containerd still starting exits, and expects to be run again.
while :; do
    "$KUBELET" --config /etc/node/kubelet.json --kubeconfig /etc/node/kubeconfig --node-ip "$NODE_IPS" \
        >>/var/log/kubelet.log 2>&1 || sleep 1
done
