#!/bin/bash
# build-images.sh ARCHITECTURE...: builds the image for each of amd64, arm64 and armv7 that is named.
# It writes dist/edgeproxy.tar, one OCI archive of them all, and each one's files to build/image/ARCHITECTURE.
# It needs root and the Debian and PyPI mirrors, but no image registry: mmdebstrap makes the bases.
set -euo pipefail
script=$(realpath "$0")
cd "$(dirname "$script")/.."

declare -A debian=([amd64]=amd64 [arm64]=arm64 [armv7]=armhf)
declare -A platforms=([amd64]=linux/amd64 [arm64]=linux/arm64 [armhf]=linux/arm/v7)

fail() { echo "$*" >&2; exit 1; }

buildah() {
    # A store of its own, by plain copies, since overlays need rights that a user namespace lacks.
    command buildah --root "$PWD/build/containers" --runroot "$PWD/build/containers-run" --storage-driver vfs "$@"
}

# Runs this script again, with QEMU as the loader of Arm programs for it alone. That takes Linux 6.7.
rerun_with_emulators() {
    EMULATORS_REGISTERED=1 unshare --user --mount sh -ec '
        until grep -q . /proc/self/gid_map; do sleep 0.1; done
        exec sh -ec "$0" sh "$@"' '
        mount -t binfmt_misc emulators /proc/sys/fs/binfmt_misc
        for name in aarch64 arm; do cat /usr/lib/binfmt.d/qemu-$name.conf > /proc/sys/fs/binfmt_misc/register; done
        exec "$@"' "$script" "$@" &
    while [ /proc/$!/ns/user -ef /proc/$$/ns/user ]; do sleep 0.1; done
    for map in uid_map gid_map; do cat /proc/$$/$map > /proc/$!/$map; done
    wait $!
    exit
}

# Makes localhost/base-$1 if it is missing.
make_base() {
    buildah inspect --type image "localhost/base-$1" &>/dev/null && return
    mmdebstrap --quiet --variant=apt --architectures="$1" --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' bookworm - | tar --delete ./dev > build/base.tar
    local container architecture variant
    container=$(buildah from --platform "${platforms[$1]}" scratch)
    buildah add --quiet "$container" build/base.tar /
    IFS=/ read -r _ architecture variant <<<"${platforms[$1]}"
    buildah config --arch "$architecture" --variant "$variant" "$container"
    buildah commit --quiet --rm "$container" "localhost/base-$1"
    rm build/base.tar
}

[ $# -gt 0 ] || fail "name at least one of: ${!debian[*]}"
[ "$(id -u)" = 0 ] || fail "building images needs root"
for name; do
    [ "${debian[$name]:-}" ] || fail "'$name' is not one of: ${!debian[*]}"
done
for name; do
    if ! arch-test "${debian[$name]}" >/dev/null; then
        [ -z "${EMULATORS_REGISTERED:-}" ] || fail "cannot run programs for $name, even with qemu-user-static"
        rerun_with_emulators "$@"
    fi
done

mkdir -p build/image dist
own=$(dpkg --print-architecture)
make_base "$own"
buildah manifest rm localhost/edgeproxy &>/dev/null || true
buildah manifest create localhost/edgeproxy
for name; do
    architecture=${debian[$name]}
    make_base "$architecture"
    # The base sets the image's platform. With --platform, buildah 1.28 would look for BUILD_BASE in it too.
    IFS=/ read -r _ target _ <<<"${platforms[$architecture]}"
    buildah build --isolation chroot --layers --pull-never --build-arg TARGETARCH="$target" \
        --build-arg BASE="localhost/base-$architecture" --build-arg BUILD_BASE="localhost/base-$own" \
        --secret id=ca,src="${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" \
        --file daemonset/Dockerfile --tag "localhost/edgeproxy-$name" .
    buildah manifest add localhost/edgeproxy "containers-storage:localhost/edgeproxy-$name"
    container=$(buildah from --pull-never "localhost/edgeproxy-$name")
    rm -rf "build/image/$name"
    cp -a "$(buildah mount "$container")" "build/image/$name"
    buildah rm "$container"
done
buildah manifest push --all localhost/edgeproxy oci-archive:dist/edgeproxy.tar
echo "Built dist/edgeproxy.tar for: $*"
