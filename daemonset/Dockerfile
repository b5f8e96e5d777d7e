# Build from the top of the repository:  docker build -f daemonset/Dockerfile -t edgeproxy .
# BASE is any Debian 12 image. Behind a TLS proxy, add  --secret id=ca,src=BUNDLE.crt
# For another processor, add --platform. If BASE has only that processor's image, set BUILD_BASE too.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG BUILD_BASE=${BASE}

FROM ${BASE} AS runtime
# keepalived links libperl for SNMP, which we never switch on, so Perl's modules stay out with the manuals.
RUN printf 'path-exclude=%s/*\n' /usr/share/doc /usr/share/man /usr/share/locale /usr/share/perl \
        '/usr/lib/*/perl' > /etc/dpkg/dpkg.cfg.d/edgeproxy \
    && echo 'path-include=/usr/share/doc/*/copyright' >> /etc/dpkg/dpkg.cfg.d/edgeproxy \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        arptables ca-certificates iptables keepalived libbpf1 libyaml-0-2 nftables openssl python3 \
        wireguard-go wireguard-tools \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt /var/cache/debconf/*-old /var/log/*

# This stage runs on the builder's own processor, since compiling under emulation is many times slower.
FROM --platform=$BUILDPLATFORM ${BUILD_BASE} AS build
ARG TARGETARCH
RUN packages="binutils-multiarch python3-venv" \
    && if [ "$TARGETARCH" = arm ]; then \
        dpkg --add-architecture armhf; \
        packages="$packages gcc-arm-linux-gnueabihf libc6-dev:armhf libpython3-dev:armhf libyaml-dev:armhf make"; \
    fi \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $packages
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/edgeproxy
WORKDIR /source
# The libraries come first, in a layer that a change to the code leaves alone.
COPY pyproject.toml requirements-dev.txt daemonset/install-libraries.sh ./
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && sh install-libraries.sh "$TARGETARCH"
# PyYAML names its module after the builder's processor, even when it is cross-compiled.
RUN if [ "$TARGETARCH" = arm ]; then cd /opt/edgeproxy/lib/python3*/site-packages/yaml && mv _yaml.*.so _yaml.so; fi
COPY README.md ./
COPY edgeproxy edgeproxy
RUN /opt/pip/bin/pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir dist . \
    && /opt/pip/bin/pip --python /opt/edgeproxy/bin/python install --no-cache-dir --no-deps --no-index dist/*.whl

FROM runtime
LABEL org.opencontainers.image.title=edgeproxy \
      org.opencontainers.image.description="Service routing and cluster DNS for Kubernetes edge nodes"
COPY --from=build /opt/edgeproxy /opt/edgeproxy
ENV PATH=/opt/edgeproxy/bin:/usr/sbin:/usr/bin:/sbin:/bin
# Fails here, and not on a node, if a library was built for the wrong processor.
RUN python3 -B -c 'import msgspec, uvloop, yaml.cyaml'
COPY daemonset/standby-pod.sh daemonset/supervise.sh /opt/edgeproxy/
ENTRYPOINT ["/bin/sh", "/opt/edgeproxy/supervise.sh"]
CMD ["run"]
