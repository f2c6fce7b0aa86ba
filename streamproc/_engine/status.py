"""What `/v1/status` says."""

import itertools
import os
import socket
import time
from dataclasses import asdict
from typing import Any

from streamproc._engine.cluster.cluster import Cluster
from streamproc._engine.directory import Directory
from streamproc._engine.fleet import Fleet
from streamproc._engine.storage import Storage
from streamproc._engine.stores.table import LEASE_SECONDS, Gateway
from streamproc._engine.supervisor import Supervisor
from streamproc._router.placement import WorkerPool
from streamproc._router.router import Router

#: How many of a worker's stream IDs are listed.
_LISTED_STREAMS = 100


def describe(router: Router, fleet: Fleet, healthy: bool, space: str | None) -> dict[str, Any]:
    return {
        "pid": os.getpid(),
        "cpu_seconds": time.process_time(),
        "healthy": healthy,
        "store_error": router.store_error or None,
        "log_bytes": router.admission.logs.total,
        "history_bytes": router.history.size,
        "handlers": {name: _handler(router, fleet, pool) for name, pool in router.pools.items()},
        "workers": [_worker(router, fleet, supervisor, space) for supervisor in fleet],
    }


def summarise(router: Router, healthy: bool, url: str) -> dict[str, Any]:
    """What a gateway tells the others of itself."""
    slots = [slot for pool in router.pools.values() for slot in pool.slots]
    return {
        "url": url,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "state": "stopping" if router.stopping else "ready" if healthy else "unhealthy",
        "handlers": list(router.pools),
        "streams": sum(map(len, router.registry.awake.values())),
        "workers": len(slots),
        "ready_workers": sum(slot.ready for slot in slots),
    }


def describe_store(storage: Storage, directory: Directory) -> dict[str, Any]:
    writer = storage.writer
    totals = {
        "durable": writer.durable,
        "bytes": writer.usage.bytes.total(),
        "commits": writer.commits,
        "written_bytes": writer.written_bytes,
        "expired": directory.expired,
    }
    if not isinstance(directory, Cluster):
        return {"store": totals}
    members = directory.members
    gateways = [_gateway(each) | {"this": each.id == members.id} for each in members.gateways]
    return {
        "store": totals | {"claimed": directory.claims.taken},
        "gateways": sorted(gateways, key=lambda each: (each["host"] or "", each["url"] or "", each["id"])),
    }


def _gateway(gateway: Gateway) -> dict[str, Any]:
    unknown = dict.fromkeys(["url", "host", "pid", "handlers", "streams", "workers", "ready_workers"])
    said = gateway.summary or unknown | {"state": "other secret"}
    silent = {"state": "silent"} if gateway.silence >= LEASE_SECONDS else {}
    return {"id": gateway.id, "silence_seconds": round(gateway.silence, 1)} | said | silent


def _handler(router: Router, fleet: Fleet, pool: WorkerPool) -> dict[str, Any]:
    return {
        "streams": len(router.registry.awake[pool.name]),
        "asleep": router.store.usage.asleep_by_handler[pool.name],
        "waiting": len(pool.waiting),
        "auto_workers": fleet.is_auto(pool.name),
        "refused": pool.refused,
        "outcomes": dict(pool.totals.outcomes),
        "result_seconds": pool.totals.result_seconds,
        "timing": pool.totals.timing.read(),
        "replayed_frames": pool.totals.replayed,
        "failed_starts": pool.failed_starts,
        "start_error": pool.start_error if pool.failed_starts else None,
    }


def _worker(router: Router, fleet: Fleet, supervisor: Supervisor, space: str | None) -> dict[str, Any]:
    slot = supervisor.slot
    ids = (name.id for name in slot.streams.values() if space is None or name.space == space)
    return {
        "id": slot.id,
        "pid": slot.pid,
        "handler": slot.pool.name,
        "device": slot.device,
        "node": supervisor.node,
        "state": fleet.state_of(supervisor),
        "version": str(slot.version) if slot.version else None,
        "hang": slot.hang or None,
        "drain_error": fleet.drain_errors.get(slot.id),
        "streams": len(slot.streams),
        "load": round(slot.load.shown, 3),
        "real_time_load": round(min(slot.load.needed, 1.0), 3),
        "leaving": router.count_leaving(slot),
        "stream_ids": list(itertools.islice(ids, _LISTED_STREAMS)),
        "restarts": slot.restarts,
        "cpu_seconds": slot.cpu_seconds,
        "batches": sum(totals.batches for totals in slot.methods.values()),
        "items": sum(totals.items for totals in slot.methods.values()),
        "methods": {name: asdict(totals) for name, totals in slot.methods.items()},
    }
