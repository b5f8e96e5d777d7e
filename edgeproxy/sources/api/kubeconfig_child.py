"""The child process of `kubeconfig.py`: it prints what a kubeconfig comes to, or why it cannot."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import yaml
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config.kube_config import KubeConfigLoader

from edgeproxy.sources.api.kubeconfig import PLUGIN_FAILED, Resolved

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def _named_files(content: dict[str, Any], folder: Path) -> Iterator[str]:
    for section in ("cluster", "user"):
        for entry in content.get(f"{section}s") or ():
            settings = entry.get(section) or {}
            yield from (str(folder / settings[key]) for key in _FILE_KEYS if settings.get(key))


def _text(path: str | None) -> str:
    return Path(path).read_text() + "\n" if path else ""


def _resolve(path: Path) -> Resolved:
    content = yaml.safe_load(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError("it is not a kubeconfig")
    temporary = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # A pod's root may be read-only.
    loader = KubeConfigLoader(content, config_base_path=str(path.parent), temp_file_path=temporary)
    settings = Configuration()
    try:
        asyncio.run(loader.load_and_set(settings))
    except Exception as error:
        user = (loader.current_context or {})["context"].get("user")
        if any(each.get("name") == user and "exec" in each["user"] for each in content.get("users") or ()):
            print(" ".join(str(error).split()), file=sys.stderr)
            sys.exit(PLUGIN_FAILED)
        raise
    server = settings.host or ""
    url = urlsplit(server)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("its server is not a URL such as https://192.0.2.1:6443")
    if settings.proxy:
        raise ValueError("proxy-url is not supported")
    return Resolved(
        server=server,
        authorization=settings.api_key.get("BearerToken", "").strip(),
        ca=_text(settings.ssl_ca_cert),
        client_identity=_text(settings.cert_file) + _text(settings.key_file),
        verify=settings.verify_ssl,
        server_name=settings.tls_server_name or "",
        files=[str(path), *_named_files(content, path.parent)],
    )


if __name__ == "__main__":
    logging.disable()
    try:
        sys.stdout.buffer.write(msgspec.json.encode(_resolve(Path(sys.argv[1]).absolute())))
    except yaml.MarkedYAMLError as error:  # Its own text would quote the line, which may hold a token.
        sys.exit(f"line {error.problem_mark.line + 1 if error.problem_mark else 1} is not YAML")
    except Exception as error:  # The library raises whatever a missing or misshapen field leads to.
        sys.exit(" ".join(str(error).split()) or type(error).__name__)
