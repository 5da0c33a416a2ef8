CREATE SCHEMA IF NOT EXISTS pgsqueal;

-- One row for each slot. The columns that change every second are small, and the large ones change seldom.
CREATE TABLE IF NOT EXISTS pgsqueal.checkpoint (
    slot text PRIMARY KEY,
    format integer NOT NULL,
    system_id numeric(20) NOT NULL,
    timeline bigint NOT NULL,
    confirmed pg_lsn NOT NULL,
    counter bigint NOT NULL,
    gap_counter bigint NOT NULL DEFAULT 0,
    swept jsonb NOT NULL,
    -- Not jsonb, which refuses characters that the database's encoding lacks even when they are escaped.
    regions json NOT NULL,
    catalog json NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now()
);

-- Crash recovery empties an unlogged table, which is how the daemon learns of a crash.
CREATE UNLOGGED TABLE IF NOT EXISTS pgsqueal.uptime (
    slot text PRIMARY KEY
);

-- The outbox. It needs no privilege, so the daemon honours only keys under outbox.prefixes.
CREATE OR REPLACE FUNCTION pgsqueal.invalidate(key text) RETURNS void
    LANGUAGE sql VOLATILE STRICT
    AS $$ SELECT FROM pg_catalog.pg_logical_emit_message(true, 'pgsqueal', pg_catalog.convert_to(
        key, CASE pg_catalog.getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END::name)) $$;

GRANT USAGE ON SCHEMA pgsqueal TO PUBLIC;
GRANT EXECUTE ON FUNCTION pgsqueal.invalidate(text) TO PUBLIC;
