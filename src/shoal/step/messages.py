"""What replicas tell one another at the end of a backward, and before a step."""

import struct
from typing import NamedTuple

from shoal.groups.calls import Call, named

# The two calls share a key, so that a replica that had no backward can join one from its step.
BACKWARD = named("backward()")
STEP = Call(BACKWARD.key, "optimizer.step()")

# By the number of a model's gradient table: a byte for each row, as `gradients.py` describes.
States = dict[int, bytes]


class BackwardMessage(NamedTuple):
    progress: int  # A hash of how far the replica is in its data.
    batch: int  # A hash of the batch that the loss came from, or 0 if that is unknown.
    loss_weights: int  # A hash of what it took each replica to count for.
    reducer: int  # The `status()` of its buckets, if it has any.
    is_ahead: bool  # It has gone on without waiting for the others' messages.
    is_counting: bool  # The backward is only beginning, with an exchange of denominators.
    states: States  # Of the gradients that this backward reached.


class StepMessage(NamedTuple):
    progress: int
    is_idle: bool  # The replica has no weight in this batch.
    hyperparameters: int  # A digest of the optimizer's.
    edits: int  # A digest of the gradients that the user has set or changed.
    stream: int  # A digest of the random stream that it would draw from, if it may draw.
    weights_changed: bool  # By something other than this optimizer, since its last step.
    is_stale: bool  # Something has changed that its update had planned on.
    is_ahead: bool
    states: States  # Of the optimizer's gradients.


Message = BackwardMessage | StepMessage

_BACKWARD_HEADER = struct.Struct("<?qqqq??")  # Each starts with whether it is a step's.
_STEP_HEADER = struct.Struct("<?q?QQQ???")
_TABLE_HEADER = struct.Struct("<II")


def pack(message: Message) -> bytes:
    is_step = type(message) is StepMessage
    payload = (_STEP_HEADER if is_step else _BACKWARD_HEADER).pack(is_step, *message[:-1])
    for number, states in sorted(message.states.items()):
        payload += _TABLE_HEADER.pack(number, len(states)) + states
    return payload


def unpack(payload: bytes) -> Message:
    header = _STEP_HEADER if payload[0] else _BACKWARD_HEADER
    is_step, *fields = header.unpack_from(payload)
    states, offset = {}, header.size
    while offset < len(payload):
        number, rows = _TABLE_HEADER.unpack_from(payload, offset)
        offset += _TABLE_HEADER.size + rows
        states[number] = payload[offset - rows : offset]
    return (StepMessage if is_step else BackwardMessage)._make([*fields, states])
