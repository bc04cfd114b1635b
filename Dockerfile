# opscope for a cluster. docs/install.md says how to build and launch it.

# Any Debian or Ubuntu image with Python 3.11 or later, its C headers and pip.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
USER root
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY pyproject.toml README.md ./
COPY native native
COPY src src
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

FROM ${BASE}
USER root
# The image is the environment, so its own Python may be installed into.
ARG PIP_BREAK_SYSTEM_PACKAGES=1
# Words for pip, so it may name an index too. Plain "torch" keeps one that the base image has.
ARG TORCH=torch==2.13.0
# torch has a layer of its own, which a new opscope does not rebuild.
RUN python3 -m pip install --no-cache-dir ${TORCH}

ARG EXTRAS=transformers,tensorboard,chakra,pandas
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir "$(echo /wheels/*.whl)[${EXTRAS}]"

# Schedulers often impose a user of their own, who has no entry in /etc/passwd. torch wants a name
# for its cache, and Hugging Face a home.
ENV HOME=/home/opscope USER=opscope
RUN useradd --uid 10001 --no-create-home opscope && install -d -m 1777 /home/opscope /work
USER 10001
WORKDIR /work

# No ENTRYPOINT, so that the command can be torchrun.
CMD ["opscope", "--help"]
