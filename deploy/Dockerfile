# From the repository's root: docker build -f deploy/Dockerfile -t shardline:0.1.0 .
ARG BASE=python:3.12-slim
FROM ${BASE}

# Triton compiles its launcher when a rank starts. CUDA's libraries come with torch, but NCCL loads the verbs library and
# its drivers from the system, and without them it uses TCP in place of InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home shardline

# For another build of torch, such as one for CUDA 12, name its package index or its versions.
ARG TORCH="torch torchvision"
ARG TORCH_INDEX_URL=""
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} $TORCH

# The dependencies are a layer of their own, so that a change of code does not fetch them again.
COPY pyproject.toml /tmp/
RUN python -c "import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')" \
        < /tmp/pyproject.toml > /tmp/requirements.txt \
    && pip install --no-cache-dir --requirement /tmp/requirements.txt

COPY . /tmp/source
RUN pip install --no-cache-dir --no-deps /tmp/source && rm -rf /tmp/*

# Where some clusters mount the GPU's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
WORKDIR /home/shardline
EXPOSE 50051 8000
ENTRYPOINT ["shardline"]
CMD ["--help"]
