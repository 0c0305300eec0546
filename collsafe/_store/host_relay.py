"""Add up each host's ballots locally, so that a vote costs the store two requests per host.

Here a host is a machine. The first of a team's ranks on it to take the name of a local socket is
the *relay*, and *leads*. The others connect to it, and *follow*. At an exit each follower sends its
ballot to the relay, which votes for all of them, and tells them when the gate has opened.

Ballots are numbers that the store would add anyway, so a vote that goes through the relay differs
only in that it comes a little later. A rank that neither leads nor follows votes on the store
itself.

If the relay's followers are the whole team, it only hands them a ballot box (``ballot_box.py``),
and is then closed.
"""

from __future__ import annotations

import array
import contextlib
import operator
import os
import select
import socket
import struct
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

from collsafe._runtime.processes import is_same_user
from collsafe._store import ballot_box
from collsafe._store.ballot_box import BallotBox
from collsafe._store.sockets import pass_on_if_foreign

__protected__ = True

MAX_ENCLOSURE_BYTES = 4096
_HEADER = struct.Struct("qqq")
"""A message's exit number, ballot and place. The enclosure follows them."""
_BOX_MESSAGE = _HEADER.pack(-1, 0, 0)
"""Goes with the descriptors of a ballot box. To a rank that takes no box, it is of no exit."""
_MAX_WAITING_FOLLOWERS = 4096
_get_exit_number = operator.attrgetter("exit_number")


class Message(NamedTuple):
    """From a follower, its vote. From the relay, the news that the gate is open."""

    exit_number: int
    ballot: int = 0
    place: int = 0
    """The sender's index among the team's ranks."""
    enclosure: bytes = b""
    """The follower's numbers, or the total of all, if the block adds any up and they fit."""


def address(prefix: str) -> bytes:
    """Return the socket's name for the team with this key prefix.

    The name is in Linux's abstract namespace, which leaves no file, and reaches as far as the
    loopback interface does.
    """
    return b"\0" + prefix.encode()


class HostRelay:
    """One rank's link to its *peers*: the followers if it is the relay, or else the relay."""

    def __init__(self, prefix: str | None = None) -> None:
        """Without a prefix, or where there is no such socket, the rank will not lead or follow."""
        self.leads = False
        self.follows = False
        self._listener: socket.socket | None = None
        self._peers: dict[int, socket.socket] = {}
        """The socket to each peer, by descriptor."""
        self._latest: dict[int, Message] = {}
        """The last message from each peer, by descriptor."""
        self._polled_waker: object = None
        if prefix and sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._listen_or_connect(address(prefix))

    def _listen_or_connect(self, name: bytes) -> None:
        """Take the socket's name, or else follow the rank that has taken it."""
        with contextlib.ExitStack() as close_unless_kept:
            endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            close_unless_kept.enter_context(endpoint)
            endpoint.setblocking(False)
            try:
                endpoint.bind(name)
            except OSError:
                endpoint.connect(name)
                if not is_same_user(endpoint):
                    return
                self.follows = True
                self._peers = {endpoint.fileno(): endpoint}
            else:
                endpoint.listen(_MAX_WAITING_FOLLOWERS)
                self._listener = endpoint
            close_unless_kept.pop_all()

    def open(self) -> None:
        """Let the followers in, if this rank has taken the name. Call it once the team has formed.

        Each rank connects before it signs up, so by then all followers are waiting.
        """
        if self._listener is None:
            return
        with self._listener as listener, contextlib.suppress(BlockingIOError):
            while True:
                peer, _ = listener.accept()
                if is_same_user(peer):
                    peer.setblocking(False)
                    self._peers[peer.fileno()] = peer
                else:
                    peer.close()
        self._listener = None
        self.leads = bool(self._peers)

    def hand_out_box(self, size: int) -> BallotBox | None:
        """Make a box and send it to all followers, if they are the rest of the ``size`` ranks.

        Returns None unless all of them have been sent it.
        """
        if not self.leads or len(self._peers) != size - 1:
            return None
        descriptors = ballot_box.make_descriptors(size)
        if not descriptors:
            return None
        box = BallotBox(size, descriptors)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        try:
            for peer in self._peers.values():
                peer.sendmsg([_BOX_MESSAGE], rights, socket.MSG_NOSIGNAL)
        except OSError:
            box.close()
            return None
        return box

    def take_box(self, size: int) -> BallotBox | None:
        """Take the box that the relay has sent. None if this process can open no more files."""
        (relay,) = self._peers.values()
        descriptors = array.array("i")
        room = socket.CMSG_SPACE(ballot_box.DESCRIPTORS * descriptors.itemsize)
        _, parts, _, _ = relay.recvmsg(len(_BOX_MESSAGE), room, socket.MSG_CMSG_CLOEXEC)
        for _, _, data in parts:
            descriptors.frombytes(data)
        if len(descriptors) == ballot_box.DESCRIPTORS:
            return BallotBox(size, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return None

    def send(self, message: Message) -> None:
        """Send a message to every peer, without waiting."""
        data = _HEADER.pack(message.exit_number, message.ballot, message.place) + message.enclosure
        for peer in self._peers.values():
            try:
                peer.send(data, socket.MSG_NOSIGNAL)
            except OSError as error:
                # The peer is gone, or has long stopped reading. A roll call finds that out.
                pass_on_if_foreign(error)

    def hear(self, exit_number: int, waker: Any, seconds: float) -> bool:
        """Return whether every peer has sent its message for this exit, after at most ``seconds``.

        ``waker`` is the calling thread's ``SocketWaker``, and ends the wait early.
        """
        if waker is not self._polled_waker:  # The first call, or another thread runs the blocks.
            self._polled_waker = waker
            self._poll = select.poll()
            for descriptor in (*self._peers, waker.socket.fileno()):
                self._poll.register(descriptor, select.POLLIN)
        if self._has_all(exit_number):
            return True
        for descriptor, _ in self._poll.poll(1000 * seconds):
            if descriptor not in self._peers:
                waker.clear()
            elif not self._receive(descriptor):
                self._poll.unregister(descriptor)  # The peer is gone.
        return self._has_all(exit_number)

    @property
    def heard(self) -> Collection[Message]:
        """The latest message from each peer."""
        return self._latest.values()

    def drain(self) -> None:
        """Read all that has come. The ballots of failed blocks would otherwise fill the socket."""
        for descriptor in self._peers:
            while self._receive(descriptor):
                pass

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()
        for peer in list(self._peers.values()):
            peer.close()

    def _has_all(self, exit_number: int) -> bool:
        # This method runs several times in each vote, so the loop is left to C.
        exit_numbers = map(_get_exit_number, self._latest.values())
        return operator.countOf(exit_numbers, exit_number) == len(self._peers)

    def _receive(self, descriptor: int) -> bool:
        """Read one message from a peer. Return False if none has come, or the peer is gone."""
        try:
            data = self._peers[descriptor].recv(_HEADER.size + MAX_ENCLOSURE_BYTES)
            # A closed socket gives no bytes, and this then raises.
            exit_number, ballot, place = _HEADER.unpack_from(data)
            self._latest[descriptor] = Message(exit_number, ballot, place, data[_HEADER.size :])
        except (OSError, struct.error) as error:
            pass_on_if_foreign(error)
            return False
        return True
