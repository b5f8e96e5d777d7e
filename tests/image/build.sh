#!/bin/sh
# Builds localhost/edgeproxy:test for the tests. It needs root and the Debian and PyPI
# mirrors, but no image registry: mmdebstrap makes the base.
set -eu
cd "$(dirname "$0")/../.."

base=localhost/edgeproxy-base:bookworm
if ! podman image exists "$base"; then
    archive=$(mktemp --suffix=.tar)
    trap 'rm -f "$archive"' EXIT
    mmdebstrap --quiet --variant=apt --hook-dir=/usr/share/mmdebstrap/hooks/merged-usr \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/man/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' bookworm "$archive"
    podman import --quiet "$archive" "$base"
fi

buildah bud --isolation chroot --layers --pull-never --build-arg BASE="$base" \
    --secret id=ca,src="${PIP_CERT:-/etc/ssl/certs/ca-certificates.crt}" \
    --file daemonset/Dockerfile --tag localhost/edgeproxy:test .
