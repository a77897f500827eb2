# Two images: `api`, with no torch, and `worker`, which serves on a CPU or an NVIDIA GPU.
# With `--build-arg TORCH=cpu`, the worker has no CUDA, which is two thirds of its size.
# BASE may be any Debian image that has Python 3.11 or newer and pip on its PATH.
ARG BASE=python:3.11.13-slim-bookworm@sha256:86adf8dbadc3d6e82ee5dd2c74bec2e1c2467cdad47886280501df722372d2e1
ARG TORCH=cuda
FROM ${BASE} AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore \
    TOKENCX_HOME=/var/lib/tokencx HF_HOME=/var/cache/huggingface
# The font draws labels and concept names beyond ASCII in pictures.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-dejavu-core \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home tokencx \
    && install -d -o tokencx -g tokencx /var/lib/tokencx /var/cache/huggingface /photos /workspace
WORKDIR /workspace

# The images copy their wheel, because Buildah 1.28 cannot mount from a stage that it has cached.
FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source /source/packaging/slim

FROM base AS api
# The slim distribution, and its `api` extra as api.lock pins it.
COPY requirements/api.lock /tmp/
RUN pip install --no-deps --requirement /tmp/api.lock
COPY --from=wheel /wheel/tokencx_slim-*.whl /wheel/
RUN pip install --no-index --find-links /wheel 'tokencx-slim[api]'
USER 10001
EXPOSE 8000
CMD ["tokencx", "api", "--host", "0.0.0.0", "--port", "8000"]

# worker.lock pins the whole distribution with the extras that a server needs. It is split so that
# torch has a layer of its own, which is not built again when another dependency changes.
FROM base AS locks
COPY requirements/worker.lock /tmp/
RUN grep -E '^torch(vision)?==' /tmp/worker.lock > /tmp/torch.lock \
    && grep -E '^(triton==|nvidia-|cuda-)' /tmp/worker.lock > /tmp/cuda.lock \
    && grep -vxFf /tmp/torch.lock -f /tmp/cuda.lock /tmp/worker.lock > /tmp/rest.lock

FROM base AS torch-cpu
# The locked versions of torch and torchvision, in PyTorch's own builds for the CPU.
COPY --from=locks /tmp/torch.lock /tmp/
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu --requirement /tmp/torch.lock

FROM base AS torch-cuda
# On a GPU, Triton compiles its launcher at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=locks /tmp/torch.lock /tmp/cuda.lock /tmp/
RUN pip install --no-deps --requirement /tmp/torch.lock --requirement /tmp/cuda.lock

FROM torch-${TORCH} AS worker
COPY --from=locks /tmp/rest.lock /tmp/
RUN pip install --no-deps --requirement /tmp/rest.lock
COPY --from=wheel /wheel/tokencx-*.whl /wheel/
RUN pip install --no-deps /wheel/tokencx-*.whl
USER 10001
CMD ["tokencx", "worker"]
