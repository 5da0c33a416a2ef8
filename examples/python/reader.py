"""A reader that follows docs/leases.md.

    python3 reader.py REDIS_URL KEY COMMAND...

prints the key's value. On a miss it runs COMMAND, which stands for a query and must print JSON or nothing.
"""

import contextlib
import json
import random
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from typing import cast

import redis

LEASE_MS = 5_000  # Not renewed here, so a slower load is served but not stored.
WAIT_S = 2.0
TTL_MS = 300_000
MISS_TTL_MS = 10_000
SWAP = """
if redis.call('GETRANGE', KEYS[1], 0, #ARGV[1] - 1) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) return 1
"""


def claim(client: redis.Redis, key: str, lease: str) -> tuple[object] | None:
    """Gives (value,) for a hit. Otherwise it has taken the lease, or waited for it in vain."""
    deadline = time.monotonic() + WAIT_S
    stored = cast(bytes | None, client.get(key))
    while stored is None or stored.startswith(b"lease:"):
        if time.monotonic() > deadline:
            return None
        if stored is not None:
            time.sleep(0.02)
        stored = cast(bytes | None, client.set(key, lease, px=LEASE_MS, nx=True, get=True))
        if stored is None:
            return None
    with contextlib.suppress(ValueError):
        if entry := re.fullmatch(rb"value:[^:]*:\d+:\d+:(.*)", stored, re.DOTALL):
            return (json.loads(entry[1]),)
    client.set(key, lease, px=LEASE_MS)  # It was garbage.
    return None


def get(client: redis.Redis, key: str, load: Callable[[], object]) -> object:
    lease = f"lease:{secrets.token_hex(16)}"
    with contextlib.suppress(redis.RedisError):
        if hit := claim(client, key, lease):
            return hit[0]

    # If the lease is another's, the swap below does nothing.
    began = time.monotonic()
    value = load()
    load_ms = int((time.monotonic() - began) * 1000) + 1
    ttl = int((MISS_TTL_MS if value is None else TTL_MS) * random.uniform(0.9, 1))
    entry = f"value:{secrets.token_hex(16)}:{int(time.time() * 1000) + ttl}:{load_ms}:{json.dumps(value)}"
    with contextlib.suppress(redis.RedisError):
        client.eval(SWAP, 1, key, lease, entry, ttl)
    return value


def main() -> None:
    url, key, *command = sys.argv[1:]
    client = redis.Redis.from_url(url, socket_timeout=2)
    print(json.dumps(get(client, key, lambda: json.loads(subprocess.check_output(command) or "null"))))


if __name__ == "__main__":
    main()
