-- The tables that could have rules, with their keys. Partitions and children are covered through their parents.
SELECT coalesce(json_agg(t ORDER BY t.schema <> 'public', t.schema, t.name), '[]') FROM (
    SELECT n.nspname AS schema, c.relname AS name,
           (SELECT coalesce(json_agg(k ORDER BY k.kind DESC, k.name), '[]') FROM (
                SELECT CASE WHEN i.indisprimary THEN 'primary' ELSE 'other_unique' END AS kind,
                       i.indexrelid::regclass::text AS name, NULL::name AS parent,
                       i.indkey[0:i.indnkeyatts - 1] AS numbers
                FROM pg_index i
                WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indexprs IS NULL
                UNION ALL
                SELECT 'foreign', f.conname::text, (SELECT relname FROM pg_class WHERE oid = f.confrelid), f.conkey
                FROM pg_constraint f
                WHERE f.conrelid = c.oid AND f.contype = 'f' AND f.conparentid = 0
            ) k) AS keys,
           (SELECT coalesce(json_object_agg(attnum, attname), '{}') FROM pg_attribute
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'pgsqueal')
      AND ($1 OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid))
      AND ($1 OR NOT EXISTS (SELECT FROM pg_depend
                             WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e'))
) t
