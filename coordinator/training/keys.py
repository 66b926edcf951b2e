"""A group's key-value store, as a function of its records."""

import copy
import hashlib
import re
from collections.abc import Mapping

from tensorherd.coordinator.ledger import Changes
from tensorherd.errors import DoesNotFit, InvalidRequest
from tensorherd.v1.group_pb2 import KeyReply, KeyRequest, ValueRecord

MAX_VALUE_BYTES, MAX_KEYS, MAX_GROUP_BYTES = 2**19, 2**14, 2**26


def space_of(group: str, generation: int) -> str:
    return f"{group}/{generation}"


def operate(spaces: Mapping[str, Mapping[str, ValueRecord]], space: str, asked: KeyRequest, reply: KeyReply) -> Changes:
    """Fills `reply`. A change that was made before gets the reply that it had then."""
    values, key = spaces.get(space, {}), hashlib.sha256(asked.key.encode()).hexdigest()[:32]
    record = copy.copy(values.get(key, ValueRecord()))
    old = record.value if record.HasField("value") else None
    if asked.operation in (KeyRequest.GET, KeyRequest.COUNT):
        count = sum(each.HasField("value") for each in values.values()) if asked.operation == KeyRequest.COUNT else 0
        reply.CopyFrom(KeyReply(value=old, number=count))
    elif asked.caller in record.replies and record.replies[asked.caller].number == asked.number:
        reply.CopyFrom(record.replies[asked.caller])
    elif asked.operation == KeyRequest.COMPARE_AND_SET and old != (
        asked.expected if asked.HasField("expected") else None
    ):
        reply.CopyFrom(KeyReply(value=old))
    else:
        new = _changed(old, asked)
        if len(new or b"") > MAX_VALUE_BYTES or len(asked.caller) > 64:
            raise InvalidRequest(f"a value has at most {MAX_VALUE_BYTES} bytes")
        if len(values) + (key not in values) > MAX_KEYS or (
            new and sum(map(ValueRecord.ByteSize, values.values())) > MAX_GROUP_BYTES
        ):
            raise DoesNotFit(f"a group has at most {MAX_KEYS} keys, of {MAX_GROUP_BYTES} bytes in all")
        changed = new is not None or old is not None
        reply.CopyFrom(
            KeyReply(value=new if asked.operation == KeyRequest.ADD else None, changed=changed, number=asked.number)
        )
        record.replies[asked.caller].CopyFrom(reply)
        return {f"value/{space}/{key}": None if new is None else ValueRecord(value=new, replies=record.replies)}
    return {}


def _changed(old: bytes | None, asked: KeyRequest) -> bytes | None:
    if asked.operation != KeyRequest.ADD:
        return None if asked.operation == KeyRequest.DELETE else asked.value
    if not re.fullmatch(rb"-?\d{1,30}", old or b"0"):
        raise InvalidRequest(f"the key {asked.key[:80]!r} holds no number")
    return b"%d" % (int(old or 0) + asked.amount)
