#!/bin/sh
# A step of the Dockerfile: puts the locked libraries for the given processor into /opt/edgeproxy.
set -eu
export PATH=/opt/pip/bin:$PATH PIP_NO_CACHE_DIR=1
libraries=$(echo /opt/edgeproxy/lib/python3*/site-packages)

case $1 in
    amd64) machine=x86_64 ;;
    arm64) machine=aarch64 ;;
    arm) machine=armv7l ;;
    *) echo "edgeproxy's image is for amd64, arm64 and arm/v7, not for '$1'" >&2; exit 1 ;;
esac

pip install hatchling
python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
    > libraries.txt

mkdir wheels
if [ $machine = armv7l ]; then
    # These have no wheels for it. pip names what it compiles after the builder's processor, so rename them.
    triplet=arm-linux-gnueabihf compiled="msgspec pyyaml uvloop"
    CC=$triplet-gcc CFLAGS="-O2 -g0 -fwrapv -DNDEBUG" LDFLAGS=-L/usr/lib/$triplet LIBUV_CONFIGURE_HOST=$triplet \
        SETUPTOOLS_EXT_SUFFIX=.$(python3 -c 'import sys; print(sys.implementation.cache_tag)')-$triplet.so \
        pip wheel --no-deps --no-binary "$(echo $compiled | tr ' ' ,)" --constraint requirements-dev.txt \
        --wheel-dir wheels $compiled
    for wheel in wheels/*; do mv "$wheel" "${wheel%-*}-manylinux2014_$machine.whl"; done
fi

# Debian 12 has glibc 2.36, and takes wheels for any release up to that.
pip install --target "$libraries" --only-binary :all: --find-links wheels --platform manylinux2014_$machine \
    $(seq --format "--platform manylinux_2_%g_$machine" 17 36) \
    --constraint requirements-dev.txt --requirement libraries.txt
rm -rf "$libraries/bin"
find "$libraries" -name '*.so' -exec strip --strip-unneeded {} +
find "$libraries" \( -name '*.c' -o -name '*.pyx' -o -name '*.pxd' \) -delete
