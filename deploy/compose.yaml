# VLM_API_KEY=... docker compose -f deploy/compose.yaml up cpu      Or: up cuda
x-server: &server
  command: [serve, "${MODEL:-smolvlm-256m}"]
  environment:
    VLM_API_KEY: ${VLM_API_KEY:?Set VLM_API_KEY to the key that clients must send}
    HF_TOKEN:
  ports: ["8000:8000"]
  volumes: ["data:/data"]
  init: true
  restart: unless-stopped
  stop_grace_period: 75s

services:
  cpu:
    <<: *server
    build: {context: .., dockerfile: deploy/Containerfile, target: cpu}
  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: .., dockerfile: deploy/Containerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  data:
