# Build from the top of the repository:  docker build -f daemonset/Dockerfile -t edgeproxy .
# BASE is any Debian 12 image. Behind a TLS proxy, add  --secret id=ca,src=BUNDLE.crt
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BASE} AS runtime
# keepalived links libperl for SNMP, which we never switch on, so Perl's modules stay out with the manuals.
RUN printf 'path-exclude=%s/*\n' /usr/share/doc /usr/share/man /usr/share/locale /usr/share/perl \
        '/usr/lib/*/perl' > /etc/dpkg/dpkg.cfg.d/edgeproxy \
    && echo 'path-include=/usr/share/doc/*/copyright' >> /etc/dpkg/dpkg.cfg.d/edgeproxy \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates iptables keepalived nftables python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt /var/cache/debconf/*-old /var/log/*

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends binutils python3-venv
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/edgeproxy
WORKDIR /source
# The libraries come first, in a layer that a change to the code leaves alone.
COPY pyproject.toml requirements-dev.txt ./
RUN --mount=type=secret,id=ca \
    if [ -s /run/secrets/ca ]; then export PIP_CERT=/run/secrets/ca; fi \
    && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        > libraries.txt \
    && /opt/pip/bin/pip install --no-cache-dir hatchling \
    && /opt/pip/bin/pip --python /opt/edgeproxy/bin/python install --no-cache-dir \
        --constraint requirements-dev.txt --requirement libraries.txt \
    && strip --strip-unneeded $(find /opt/edgeproxy -name "*.so") \
    && find /opt/edgeproxy \( -name '*.c' -o -name '*.pyx' -o -name '*.pxd' \) -delete
COPY README.md ./
COPY edgeproxy edgeproxy
RUN /opt/pip/bin/pip wheel --no-cache-dir --no-deps --no-build-isolation --wheel-dir dist . \
    && /opt/pip/bin/pip --python /opt/edgeproxy/bin/python install --no-cache-dir --no-deps --no-index dist/*.whl

FROM runtime
LABEL org.opencontainers.image.title=edgeproxy \
      org.opencontainers.image.description="Service routing and cluster DNS for Kubernetes edge nodes"
COPY --from=build /opt/edgeproxy /opt/edgeproxy
ENV PATH=/opt/edgeproxy/bin:/usr/sbin:/usr/bin:/sbin:/bin
ENTRYPOINT ["edgeproxy"]
CMD ["run"]
