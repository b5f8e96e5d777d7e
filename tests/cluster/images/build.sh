#!/bin/sh
# Writes into build/cluster what the tests in tests/cluster start from: every image in one archive, and the
# last release's files, which are taken from git. It needs root, but no image registry.
set -eu
cd "$(dirname "$0")/../../.."

release=$(python3 -Bc 'from tests.lab.release import COMMIT; print(COMMIT)')
into=build/cluster
lab=localhost/edgeproxy-lab
rm -rf $into
mkdir -p $into/release $into/context

build() {
    buildah bud --quiet --isolation chroot --layers --pull-never "$@"
}

tests/image/build.sh
podman tag localhost/edgeproxy:test $lab/edgeproxy

git -c safe.directory='*' archive "$release" | tar -x -C $into/release
build --build-arg BASE=localhost/edgeproxy-base:bookworm --tag $lab/release \
    --secret id=ca,src="${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" \
    --file $into/release/daemonset/Dockerfile $into/release

cp .tools/bin/kube-proxy .tools/bin/coredns tests/cluster/images/agnhost.py $into/context
for name in pause kube-proxy coredns agnhost; do
    build --build-arg BASE=$lab/release --target $name --tag $lab/$name \
        --file tests/cluster/images/Containerfile $into/context
done
rm -r $into/context

podman save --quiet --multi-image-archive --output $into/images.tar \
    $lab/edgeproxy $lab/release $lab/pause $lab/kube-proxy $lab/coredns $lab/agnhost
