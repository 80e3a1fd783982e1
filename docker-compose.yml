# With GPUs:  DENOISED_API_KEYS=... docker compose up
# Without:    DENOISED_API_KEYS=... docker compose up api worker-cpu
# After changing the source or TORCH_INDEX_URL, add --build.

x-needs-a-key: ${DENOISED_ACCOUNTS_FILE:-${DENOISED_API_KEYS:?set DENOISED_API_KEYS, for example to the output of openssl rand -hex 24}}

x-role: &role
  restart: unless-stopped
  stop_grace_period: 30s  # Time to hand jobs back, and to answer waiting clients.
  init: true
  depends_on:
    redis: {condition: service_healthy}

x-open-files: &open-files
  nofile: {soft: 65536, hard: 65536}  # Every waiting client holds a connection.

x-shared-settings: &shared-settings
  DENOISED_REDIS_URL: redis://redis:6379
  DENOISED_RESULTS_URL: ${DENOISED_RESULTS_URL:-file:///results}
  AWS_ACCESS_KEY_ID:  # With no value, a variable is passed on only if it is set.
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_ENDPOINT_URL:
  DENOISED_MODELS: ${DENOISED_MODELS:-}
  DENOISED_REPLACED_MODEL_SECONDS: ${DENOISED_REPLACED_MODEL_SECONDS:-}

# Its services share every layer but no `image` name: builds that write one name at the same time can fail.
x-worker-image: &worker-image
  build:
    context: .
    dockerfile: docker/Dockerfile
    target: worker
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  volumes:
    - cache:/cache
    - results:/results
    - ${DENOISED_MODEL_DIR:-./models}:/models:ro

x-worker: &worker
  <<: [*role, *worker-image]
  command: [denoised, worker]
  healthcheck:
    test: [CMD, denoised, health]
    interval: 30s
    start_period: 10m  # The first start downloads and compiles.

x-worker-settings: &worker-settings
  <<: *shared-settings
  DENOISED_PRECISION: ${DENOISED_PRECISION:-}
  DENOISED_COMPILE: ${DENOISED_COMPILE:-}
  DENOISED_WATCHDOG_SECONDS: ${DENOISED_WATCHDOG_SECONDS:-}
  DENOISED_CACHE_DIR: /cache/denoised
  HF_HOME: /cache/huggingface
  HF_TOKEN: ${HF_TOKEN:-}

x-gpus: &gpus
  environment:
    <<: *worker-settings
    DENOISED_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  redis:
    image: redis:7.2-alpine
    user: redis
    restart: unless-stopped
    stop_grace_period: 30s
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction, --save, ""]
    volumes:
      - redis:/data
    ulimits: *open-files
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 5m  # Redis answers only once it has read its whole append-only file.

  api:
    <<: *role
    build: &api-image {context: ., dockerfile: docker/Dockerfile, target: api}
    command: [denoised, api]
    depends_on:
      redis: {condition: service_healthy}
      webhooks: {condition: service_started}  # So that naming the API starts them too.
    environment:
      <<: *shared-settings
      DENOISED_HOST: 0.0.0.0
      DENOISED_API_KEYS: ${DENOISED_API_KEYS:-}
      DENOISED_ACCOUNTS_FILE: ${DENOISED_ACCOUNTS_FILE:-}
      DENOISED_WEBHOOK_HOSTS: ${DENOISED_WEBHOOK_HOSTS:-}
      DENOISED_CORS_ORIGINS: ${DENOISED_CORS_ORIGINS:-}
      DENOISED_ROOT_PATH: ${DENOISED_ROOT_PATH:-}
      DENOISED_DEFAULT_MODEL: ${DENOISED_DEFAULT_MODEL:-}
      DENOISED_MAX_QUEUED: ${DENOISED_MAX_QUEUED:-}
      DENOISED_MAX_QUEUED_PER_KEY: ${DENOISED_MAX_QUEUED_PER_KEY:-}
      DENOISED_MAX_STORED_BYTES: ${DENOISED_MAX_STORED_BYTES:-}
      DENOISED_MAX_REDIS_BYTES: ${DENOISED_MAX_REDIS_BYTES:-}
      DENOISED_MAX_WAIT_SECONDS: ${DENOISED_MAX_WAIT_SECONDS:-}
      DENOISED_RESULT_TTL_SECONDS: ${DENOISED_RESULT_TTL_SECONDS:-}
    volumes:
      - results:/results
      - ${DENOISED_CONFIG_DIR:-./config}:/config:ro  # A folder, since a mounted file misses an editor's saves.
    ports:
      - ${DENOISED_PUBLISH:-127.0.0.1:8000}:8000
    ulimits: *open-files
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s

  webhooks:
    <<: *role
    build: *api-image
    command: [denoised, webhooks]
    environment:
      DENOISED_REDIS_URL: redis://redis:6379
      DENOISED_WEBHOOK_HOSTS: ${DENOISED_WEBHOOK_HOSTS:-}
      DENOISED_WEBHOOK_SECRET: ${DENOISED_WEBHOOK_SECRET:-}
      DENOISED_WEBHOOK_WORKERS: ${DENOISED_WEBHOOK_WORKERS:-}

  # Docker restarts a worker whatever its exit status. On a host whose GPUs cannot be used, this stops
  # `docker compose up` with the remedy, before the worker starts.
  doctor:
    <<: [*worker-image, *gpus]
    command: [denoised, doctor, --no-model]
    restart: "no"
    init: true
    depends_on:
      redis: {condition: service_healthy}

  worker:
    <<: [*worker, *gpus]
    depends_on:
      redis: {condition: service_healthy}
      doctor: {condition: service_completed_successfully}

  worker-cpu:
    <<: *worker
    profiles: [cpu]
    environment:
      <<: *worker-settings
      DENOISED_DEVICE: cpu

volumes:
  redis:
  results:
  cache:
