"""Writes the cache and the keys without a pause, and checks what a power cut has left of them.

Each write has a number, which is printed once the write has returned.
"""

import itertools
import json
import os
import sys
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from edgeproxy.cluster.records import Namespace
from edgeproxy.runtime.config import CACHE_FILE
from edgeproxy.site.wireguard import key_files
from edgeproxy.site.wireguard.identity import numbers_for
from edgeproxy.sources.cache.file import CacheFile, Header

NODE = "a1"
_RECORDS = 8  # Each write changes all of them, and each has a page of the file to itself.


def _records(number):
    filler = os.urandom(3000).hex()
    return [Namespace(name=f"n{index}", uid=f"{number} {filler}") for index in range(_RECORDS)]


def _write_cache(folder, number):
    changes = {Namespace: {each.key: each for each in _records(number)}}
    assert CacheFile(folder / CACHE_FILE).write(Header(NODE, frozenset(), number), changes, True, True)


def _write_peers(folder, number):
    callers = {f"{number}-{index}": None for index in range(400)}
    key_files.save(folder, key_files.Saved(NODE, numbers_for(NODE)[0], {}, callers))


def _write_key(folder, number):
    key_files.ensure_key(folder / f"{number}.key")


WRITERS = {"cache": _write_cache, "peers": _write_peers, "key": _write_key}


def opened(folder):
    """The number of the write that each holds. It raises if one is torn, or mixes two writes."""
    header, records = CacheFile(folder / CACHE_FILE).read(Header(NODE, frozenset(), 0)) or (None, [])
    cache = int(header.current_at) if header else 0
    assert [each.uid.split()[0] for each in records] == [str(cache)] * _RECORDS * bool(cache)
    (peers,) = {int(name.split("-")[0]) for name in key_files.load(folder, NODE).callers} or {0}
    keys = sorted(int(path.stem) for path in folder.glob("*.key"))
    assert keys == list(range(1, len(keys) + 1))
    for number in keys[-2:]:
        key_files.ensure_key(folder / f"{number}.key")
    return {"cache": cache, "peers": peers, "key": len(keys)}


def _say(**what):
    os.write(1, f"{json.dumps(what)}\n".encode())


def main(folder):
    def keep_writing(name):
        for number in itertools.count(found[name] + 1):
            WRITERS[name](folder, number)
            _say(**{name: number})

    found = opened(folder)
    _say(found=found)
    threads = ThreadPoolExecutor(len(WRITERS))
    (failed, *_), _ = wait([threads.submit(keep_writing, name) for name in WRITERS], None, FIRST_EXCEPTION)
    print(repr(failed.exception()), flush=True)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
