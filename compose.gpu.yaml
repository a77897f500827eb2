# docker compose -f compose.yaml -f compose.gpu.yaml up --build
x-gpu: &gpu
  build:
    args:
      TORCH: cuda
  environment:
    TOKENCX_DEVICE: cuda # not auto, so that a missing GPU is an error and not a slow service
    TRITON_CACHE_DIR: /var/cache/huggingface/triton # on a volume, so that a restart compiles nothing
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]

services:
  worker: *gpu
  build-worker: *gpu
