"""The SSH transport: OpenSSH's files and habits, on paramiko's protocol."""

import logging

# Without a handler, paramiko's threads print tracebacks for failures that we report ourselves.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
