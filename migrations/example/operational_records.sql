-- The table behind the demo and the examples. `pgsqueal setup` never creates it.

CREATE TABLE IF NOT EXISTS operational_records (
    id         BIGSERIAL PRIMARY KEY,
    content    TEXT NOT NULL,
    updated_at TIMESTAMPTZ NOT NULL DEFAULT CURRENT_TIMESTAMP
);

CREATE OR REPLACE FUNCTION upsert_operational_record(p_id BIGINT, p_content TEXT) RETURNS void
LANGUAGE sql
BEGIN ATOMIC
    INSERT INTO operational_records (id, content) VALUES (p_id, p_content)
    ON CONFLICT (id) DO UPDATE SET content = excluded.content, updated_at = CURRENT_TIMESTAMP;
END;
