"""Keeping a channel silent once it has been closed.

paramiko decides on a message under a channel's lock, but sends it after letting go, so another
thread's CLOSE can overtake it. sshd then drops the whole connection, or gives the late data or EOF
to the next channel that has that number.
"""

import threading
from typing import Any, cast

import paramiko
from paramiko.common import MSG_CHANNEL_CLOSE


def silent_after_close(channel: paramiko.Channel) -> paramiko.Channel:
    channel.transport = cast(paramiko.Transport, _Outbox(channel.transport))
    return channel


class _Outbox:
    """The connection, as one channel sees it."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._sending = threading.Lock()
        self._has_sent_close = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def _send_user_message(self, message: paramiko.Message) -> None:
        with self._sending:
            if not self._has_sent_close:
                self._has_sent_close = message.asbytes()[0] == MSG_CHANNEL_CLOSE
                self._session._send_user_message(message)
