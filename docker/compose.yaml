# docker compose -f docker/compose.yaml up cpu    (or gpu)
# MODEL is a hub name, or /models/NAME for a folder under MODELS.
name: halimede

x-serve: &serve
  command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
  environment:
    HALIMEDE_HOST: 0.0.0.0
    HALIMEDE_API_KEY:
    HF_TOKEN:
  ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
  volumes:
    - cache:/home/halimede/.cache # models from the hub, and compiled kernels
    - ${MODELS:-models}:/models:ro
  shm_size: 2gb # Triton's tensors and the ranks' exchanges; Docker's default is 64 MB
  init: true
  restart: unless-stopped
  stop_grace_period: 10m # for open requests to end; an idle server stops at once

services:
  cpu:
    <<: *serve
    image: halimede:cpu
    build: { context: .., dockerfile: docker/cpu.Dockerfile }

  gpu:
    <<: *serve
    profiles: [gpu]
    image: halimede:gpu
    build: { context: .., dockerfile: docker/gpu.Dockerfile }
    ulimits: { memlock: -1 }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

volumes:
  cache:
  models:
