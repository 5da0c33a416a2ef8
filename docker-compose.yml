# PostgreSQL, two Redis regions and the daemon, to try out: docker compose up --build
# The status page is then at http://127.0.0.1:9470/. Needs Compose 2.23 or later.
name: pgsqueal

x-region: &region
  image: redis:8
  command: [redis-server, --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]
  healthcheck:
    test: [CMD, redis-cli, ping]
    interval: 2s

x-pgsqueal: &pgsqueal
  build: .
  environment:
    PGPASSWORD: ${POSTGRES_PASSWORD:-pgsqueal}
  configs:
    - source: pgsqueal
      target: /etc/pgsqueal/config.toml
  volumes:
    - journal:/var/lib/pgsqueal

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=4GB]
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-pgsqueal}
    ports: ["127.0.0.1:5432:5432"]
    volumes:
      - postgres:/var/lib/postgresql
      - ./migrations/example:/docker-entrypoint-initdb.d:ro
    healthcheck:
      # Over TCP, since the server that runs the first scripts listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 30

  redis-us:
    <<: *region
    ports: ["127.0.0.1:6379:6379"]

  redis-eu:
    <<: *region
    ports: ["127.0.0.1:6380:6379"]

  setup:
    <<: *pgsqueal
    command: [setup]
    depends_on:
      postgres: { condition: service_healthy }
      redis-us: { condition: service_healthy }
      redis-eu: { condition: service_healthy }

  pgsqueal:
    <<: *pgsqueal
    restart: unless-stopped
    ports: ["127.0.0.1:9470:9470"]
    depends_on:
      setup: { condition: service_completed_successfully }

configs:
  pgsqueal:
    content: |
      [postgres]
      url = "postgres://postgres@postgres/app"

      [[region]]
      name = "us"
      url = "redis://redis-us"

      [[region]]
      name = "eu"
      url = "redis://redis-eu"

      [[table]]
      name = "operational_records"
      keys = ["record:{id}"]

      [journal]
      path = "/var/lib/pgsqueal/journal"

      [http]
      listen = "0.0.0.0:9470"

volumes:
  journal:
  postgres:
