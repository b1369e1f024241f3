# The orchestrator itself, for CI systems. See docs/ci.md.
ARG BASE=python:3.12.8-slim-bookworm
ARG DOCKER_CLIENT=docker:27.5.1-cli

FROM ${DOCKER_CLIENT} AS client

FROM ${BASE}
# Only for builds on the machine that runs this image. Remote hosts use their own.
COPY --from=client /usr/local/bin/docker /usr/local/bin/docker
COPY . /usr/src/orchestrator
RUN python3 -m pip install --no-cache-dir "/usr/src/orchestrator[kubernetes]"
# CI systems mount the project elsewhere, and the store must still be writable.
RUN mkdir -m 1777 /work
WORKDIR /work
# Any user id may run it, and that id has no account here.
ENV HOME=/tmp USER=orchestrate ORCHESTRATE_HOME=/work/.orchestrate
ENTRYPOINT ["python3", "-P", "-m", "orchestrator"]
CMD ["--help"]
