"""Compares job keys, by which a run tells whether stored work is its own.

A job key holds everything that decides a result's bytes, as JSON values: each operand's fingerprint under its
name, the options under "options", and the shape under "result". An operand in memory has None for its
fingerprint. A journal stores the whole key, so that a refusal can say what differs, and a published result
stores only its digest.
"""

import hashlib
import json
from typing import Any

JobKey = dict[str, Any]


def job_key_digest(job_key: JobKey) -> str | None:
    """Return the hash of a job key, or None if an operand has no fingerprint."""
    if None in job_key.values():
        return None
    return hashlib.sha256(json.dumps(job_key, sort_keys=True).encode()).hexdigest()


def differences(before: JobKey, now: JobKey) -> list[str]:
    """Describe how two job keys differ. The list is empty only if work on one job serves the other."""
    descriptions = []
    for part in sorted(before.keys() | now.keys()):
        old = before.get(part, {})
        new = now.get(part, {})
        if old is None or new is None:
            descriptions.append(f"{part} is or was in memory, where changes cannot be seen")
            continue
        changed = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
        if part in ("options", "result"):
            descriptions += [f"{name} was {old.get(name)!r} and is {new.get(name)!r}" for name in changed]
        elif changed:
            descriptions.append(f"{part} differs in {', '.join(changed)}")
    return descriptions
