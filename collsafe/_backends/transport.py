"""Recognise the errors of Gloo's and NCCL's connections, by their text alone and so without torch."""

from __future__ import annotations

import re

from .._protocol.exceptions import message_of, verdict_of

_TRANSPORT = re.compile(
    r"gloo/(transport|rendezvous)/|Gloo connectFullMesh|timeout caused pair closure|monitoredBarrier"
    r"|NCCL (communicator|error in)"
)


def transport_error(error: BaseException | None) -> str:
    """The message of an error that says only that a peer could not be reached. It is never the cause."""
    if not isinstance(error, RuntimeError) or verdict_of(error) is not None:
        return ""
    message = message_of(error)[:2000]
    return message if _TRANSPORT.search(message) else ""
