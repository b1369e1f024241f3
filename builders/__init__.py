"""The code that runs on a target, on Python 3.6 and later. See docs/job-format.md."""
