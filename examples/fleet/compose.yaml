# PostgreSQL, Temporal and two workers. Set POSTGRES_PASSWORD and OPENAI_API_KEY, and then:
#
#   docker compose up -d --build
#   docker compose run --rm worker run "What is 1234 times 5678?"
#
# No port is published, since this Temporal takes anyone's word.
name: hercules-trio

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: hercules
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes: ["data:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, hercules]
      interval: 2s
      retries: 60

  # It makes its own databases on that server, and the namespace "default".
  temporal:
    image: temporalio/auto-setup:1.29.1
    restart: unless-stopped
    depends_on:
      postgres: { condition: service_healthy }
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: hercules
      POSTGRES_PWD: *password
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, -n, default, --address, "temporal:7233"]
      interval: 5s
      retries: 60

  worker:
    build: { context: ../.., dockerfile: examples/fleet/Dockerfile }
    restart: unless-stopped
    init: true
    stop_grace_period: 20s
    deploy: { replicas: 2 }
    depends_on:
      postgres: { condition: service_healthy }
      temporal: { condition: service_healthy }
    environment:
      HERCULES_STORE: postgresql://hercules@postgres/hercules
      PGPASSWORD: *password
      OPENAI_API_KEY: ${OPENAI_API_KEY:?give the model's key}

volumes:
  data:
