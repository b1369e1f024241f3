"""The SSH transport: paramiko, made to follow OpenSSH's configuration and behaviour."""

import logging

# Without a handler, paramiko's threads print tracebacks for failures that we report ourselves.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
