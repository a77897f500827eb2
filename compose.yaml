# `docker compose up`, on the CPU. docs/deployment.md has the settings, which go into `.env`.
name: tokencx

x-environment: &environment
  TOKENCX_HOME: /var/lib/tokencx
  TOKENCX_REDIS_URL: ${TOKENCX_REDIS_URL:-unix:///run/redis/redis.sock}
  TOKENCX_IMAGE_ROOTS: ${TOKENCX_IMAGE_ROOTS:-/photos}

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates by itself

x-tokencx: &tokencx
  <<: *service
  env_file:
    - path: .env
      required: false
  stop_grace_period: 130s # a request's 120 s, so that a drain is not cut short
  depends_on:
    redis:
      condition: service_healthy
  volumes:
    - home:/var/lib/tokencx
    - weights:/var/cache/huggingface
    - redis-socket:/run/redis
    - ${TOKENCX_PHOTOS:-photos}:/photos:ro

x-worker: &worker
  <<: *tokencx
  build:
    context: .
    dockerfile: docker/Dockerfile
    target: worker
    args:
      TORCH: cpu
  environment:
    <<: *environment
    TOKENCX_MODELS:
    TOKENCX_HEARTBEAT_FILE: /tmp/alive
    HF_HOME: /var/cache/huggingface
  healthcheck:
    test: [CMD, sh, -c, 'find "$$TOKENCX_HEARTBEAT_FILE" -mmin -1 | grep -q .']
    interval: 10s
    start_period: 15m # the first start downloads the weights

services:
  api:
    <<: *tokencx
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: api
    command: [tokencx, api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *environment
      TOKENCX_MODELS:
      TOKENCX_API_KEYS:
      # With no keys, these are the names by which other containers may call the API.
      TOKENCX_ALLOWED_HOSTS: api,host.docker.internal,${TOKENCX_ALLOWED_HOSTS:-}
      # Beyond loopback, the API refuses to start until keys are set.
      TOKENCX_PUBLISHED_ON: ${TOKENCX_PUBLISHED_ON:-127.0.0.1}
    ports:
      - host_ip: ${TOKENCX_PUBLISHED_ON:-127.0.0.1}
        published: ${TOKENCX_PORT:-8000}
        target: 8000
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8000/healthz", timeout=4)
      interval: 10s
      start_period: 30s

  worker:
    <<: *worker
    command: [tokencx, worker]

  build-worker:
    <<: *worker
    command: [tokencx, build-worker]

  redis:
    <<: *service
    image: redis:7.4.7-alpine@sha256:02f2cc4882f8bf87c79a220ac958f58c700bdec0dfb9b9ea61b62fb0e8f1bfcf
    user: redis
    # Redis carries photos. It writes none to disk, and only a container that mounts its socket can
    # reach it, so there is no password to manage.
    network_mode: none
    command:
      - redis-server
      - --port
      - "0"
      - --unixsocket
      - /data/redis.sock
      - --unixsocketperm
      - "666"
      - --appendonly
      - "no"
      - --save
      - ""
      - --maxmemory-policy
      - noeviction
    volumes:
      - redis-socket:/data
    healthcheck:
      test: [CMD, redis-cli, -s, /data/redis.sock, -e, ping]
      interval: 5s

volumes:
  home: # banks, concept names and jobs
  weights:
  redis-socket:
  photos: # empty, until TOKENCX_PHOTOS names a folder
