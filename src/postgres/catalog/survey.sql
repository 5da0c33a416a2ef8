-- One statement, so one snapshot. It reads base catalogs and calls nothing that opens a user's table: the convenient
-- views and functions wait behind ALTER TABLE. survey.rs puts the first WITH queries in front.
root AS (
    SELECT w.position, (SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                        WHERE c.relname = w.name AND n.nspname = w.schema) AS oid
    FROM wanted w
),
descendant AS (
    SELECT oid FROM root WHERE oid IS NOT NULL
    UNION
    SELECT i.inhrelid FROM descendant d JOIN pg_inherits i ON i.inhparent = d.oid WHERE NOT i.inhdetachpending
),
ancestor AS (
    SELECT oid FROM root WHERE oid IS NOT NULL
    UNION
    SELECT i.inhparent FROM ancestor a JOIN pg_inherits i ON i.inhrelid = a.oid
),
relation AS (
    SELECT c.oid, c.relname, c.relnamespace, c.relkind, c.relpersistence, c.relreplident, c.relispartition,
           c.relhassubclass, c.relfilenode, c.reltoastrelid
    FROM pg_class c
    WHERE c.oid = ANY (ARRAY(SELECT oid FROM descendant UNION SELECT oid FROM ancestor)) AND c.relpersistence <> 't'
),
-- A partition has its root's columns, so thousands of them add nothing here.
attribute AS (
    SELECT a.attrelid, a.attnum, a.attname, a.atttypid, a.attnotnull, a.attgenerated, a.atthasdef, a.xmin AS version
    FROM pg_attribute a
    WHERE a.attrelid = ANY (ARRAY(SELECT oid FROM root UNION SELECT oid FROM relation WHERE NOT relispartition))
      AND a.attnum > 0 AND NOT a.attisdropped
),
-- Built-in types are all listed, since the stream can still name one that a column had before.
type (oid, inner_types) AS (
    SELECT 0::oid, ARRAY(SELECT oid FROM pg_type WHERE oid < 10000 UNION SELECT atttypid FROM attribute)
    UNION
    SELECT t.oid, CASE WHEN t.oid < 10000 THEN '{}'
                       WHEN t.typtype = 'c' THEN ARRAY(SELECT atttypid FROM pg_attribute
                                                       WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped)
                       WHEN t.typtype IN ('r', 'm') THEN ARRAY(SELECT rngsubtype FROM pg_range
                                                               WHERE t.oid IN (rngtypid, rngmultitypid))
                       ELSE array_remove(ARRAY[t.typelem, t.typbasetype], 0::oid) END
    FROM type wrapper, LATERAL (SELECT * FROM pg_type WHERE oid = ANY (wrapper.inner_types) OFFSET 0) t
)
SELECT json_build_object(
    'publication_sql', (SELECT quote_ident(name) FROM wanted_publication),
    'roots', (SELECT coalesce(json_agg(oid::int8 ORDER BY position), '[]') FROM root),
    'relations', (SELECT coalesce(json_agg(r), '[]') FROM (
        SELECT c.oid::int8, c.relname AS name, format('%I.%I', n.nspname, c.relname) AS sql, n.oid::int8 AS schema,
               c.relkind AS kind, c.relpersistence = 'u' AS unlogged, c.relreplident AS identity,
               c.relispartition AS is_partition, c.relhassubclass AS had_children, c.relfilenode::int8 AS file,
               c.reltoastrelid::int8 AS toast
        FROM relation c JOIN pg_namespace n ON n.oid = c.relnamespace) r),
    'links', (SELECT coalesce(json_agg(l), '[]') FROM (
        SELECT inhrelid::int8 AS child, inhparent::int8 AS parent, xmin::text::int8 AS version
        FROM pg_inherits WHERE inhrelid IN (SELECT oid FROM relation) AND NOT inhdetachpending) l),
    'columns', (SELECT coalesce(json_agg(a), '[]') FROM (
        SELECT attrelid::int8 AS relation, attnum AS number, attname AS name, quote_ident(attname) AS sql,
               atttypid::int8 AS type_oid, attnotnull AS not_null, nullif(attgenerated::text, '') AS generated,
               version::text::int8,
               CASE WHEN atthasdef
                    THEN (SELECT d.oid::int8 FROM pg_attrdef d WHERE d.adrelid = attrelid AND d.adnum = attnum)
               END AS expression
        FROM attribute ORDER BY attrelid, attnum) a),
    'indexes', (SELECT coalesce(json_agg(i), '[]') FROM (
        SELECT i.indrelid::int8 AS relation, i.indisprimary AS is_primary, i.indisreplident AS is_identity,
               (SELECT quote_ident(relname) FROM pg_class WHERE oid = i.indexrelid) AS sql, k.columns
        FROM pg_index i,
             LATERAL (SELECT array_agg(a.attname ORDER BY array_position(i.indkey::int2[], a.attnum)) AS columns,
                             bool_and(a.attnotnull) AS not_null
                      FROM pg_attribute a
                      WHERE a.attrelid = i.indrelid AND a.attnum = ANY (i.indkey[0:i.indnkeyatts - 1])) k
        WHERE i.indrelid IN (SELECT oid FROM relation WHERE relkind IN ('r', 'p')) AND k.not_null
          AND i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL
        ORDER BY i.indexrelid) i),
    'types', (SELECT json_agg(t) FROM (
        SELECT oid::int8, typcategory AS category, typbasetype::int8 AS domain_over, inner_types::int8[] AS inner,
               CASE WHEN typoutput = 'array_out'::regproc AND typbasetype = 0 THEN typelem::int8 ELSE 0 END AS element,
               CASE WHEN typtype = 'c' AND oid >= 10000 THEN (
                   SELECT hashtextextended(array_agg(ROW(attnum, attname) ORDER BY attnum)::text, 0)
                   FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
               ) END AS attributes
        FROM type JOIN pg_type USING (oid)) t),
    'labels', (SELECT coalesce(json_agg(e), '[]') FROM (
        SELECT oid::int8, enumtypid::int8 AS type_oid, enumlabel AS text, hashtextextended(enumlabel, 0) AS hash
        FROM pg_enum WHERE enumtypid IN (SELECT oid FROM type) ORDER BY enumsortorder) e),
    'publications', (SELECT coalesce(json_agg(p), '[]') FROM (
        SELECT p.oid::int8, quote_ident(p.pubname) AS sql, p.xmin::text::int8 AS version,
               p.pubname = (SELECT name FROM wanted_publication) AS configured,
               p.puballtables AS all_tables, p.pubviaroot AS via_root,
               p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate AS every_action,
               p.pubupdate OR p.pubdelete AS checks_writes,
               coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) AS stored_generated,
               (SELECT coalesce(json_object_agg(s.pnnspid, s.oid::int8), '{}')
                FROM schema_entry s WHERE s.pnpubid = p.oid) AS schemas,
               (SELECT coalesce(json_object_agg(e.prrelid, json_build_object(
                           'oid', e.oid::int8,
                           'filtered', e.filtered,
                           'columns', CASE WHEN e.numbers IS NOT NULL THEN ARRAY(
                               SELECT attname FROM pg_attribute WHERE attrelid = e.prrelid AND attnum = ANY (e.numbers)
                           ) END)), '{}')
                FROM table_entry e WHERE e.prpubid = p.oid AND e.prrelid IN (SELECT oid FROM relation)) AS tables
        FROM pg_publication p) p)
)
