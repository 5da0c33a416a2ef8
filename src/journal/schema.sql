-- One row. `writer` names the run that may write, since two instances can share a folder.
CREATE TABLE origin (system_id TEXT NOT NULL, slot TEXT NOT NULL, counter INTEGER NOT NULL, writer INTEGER NOT NULL);

-- Every commit from `start` up to `end` is in `batches`. Those before `start` were made before the time `since`.
CREATE TABLE ranges (id INTEGER PRIMARY KEY, start INTEGER NOT NULL, "end" INTEGER NOT NULL, since INTEGER NOT NULL);

-- A row joins the batches numbered `first_id` to `id`. Commits in `data` from `horizon` on no longer count.
CREATE TABLE batches (
    id INTEGER PRIMARY KEY,
    first_id INTEGER NOT NULL,
    first_commit INTEGER NOT NULL,
    horizon INTEGER NOT NULL,
    upto INTEGER NOT NULL,
    latest_time INTEGER NOT NULL,
    written INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    data BLOB NOT NULL
);
CREATE INDEX batches_by_horizon ON batches (horizon);
CREATE INDEX batches_by_time ON batches (latest_time, first_commit);

-- Changes that sent no row event, at the position and time when they were noticed.
CREATE TABLE catalog_purges (lsn INTEGER NOT NULL, time INTEGER NOT NULL, "table" TEXT NOT NULL, cause TEXT NOT NULL);
