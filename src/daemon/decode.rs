//! pgoutput messages to batches of keys. Streaming, fetching a backlog and `tail` all go through here.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::batch::{Batch, Commit, Purge, Source};
use crate::config::{Config, Table};
use crate::failure::Result;
use crate::lsn::Lsn;
use crate::observe::{Board, Incident, TableCounters};
use crate::ownership::OUTBOX;
use crate::postgres::catalog::{Catalog, Stranger};
use crate::postgres::connect::{Sql, timely};
use crate::postgres::pgoutput::{Malformed, Message, Relation, Tuple, Values};
use crate::postgres::snapshot::{Snapshot, Xid};
use crate::rules::{Bound, Change, Column, MAX_KEY_BYTES, Sink};

/// A batch is full at this size.
const BATCH_BYTES: usize = 64 << 10;
const NOTICE_EVERY: Duration = Duration::from_secs(60);

/// What has been decoded since the last `take`.
#[derive(Default)]
pub struct Decoded {
    pub batch: Batch,
    /// The transactions that the batch has work from.
    pub transactions: Vec<(Xid, Lsn)>,
    pub received: Lsn,
}

#[derive(Clone, Copy)]
struct Transaction {
    xid: Xid,
    commit: Commit,
}

impl Decoded {
    fn note(&mut self, Transaction { xid, commit }: Transaction) -> Commit {
        if self.transactions.last() != Some(&(xid, commit.lsn)) {
            self.transactions.push((xid, commit.lsn));
        }
        commit
    }

    fn key(&mut self, transaction: Transaction, source: &Arc<Source>, key: &[u8]) {
        let commit = self.note(transaction);
        self.batch.push_key(commit, source, key);
    }

    fn purge(&mut self, transaction: Transaction, table: &str, rule: &str, cause: &str, odd_row: bool) {
        let commit = self.note(transaction);
        let mut ours = self.batch.purges().iter().rev().take_while(|purge| purge.commit == commit);
        if !ours.any(|purge| purge.table == table && purge.rule == rule && purge.odd_row == odd_row) {
            self.batch.push_purge(Purge {
                commit,
                table: table.into(),
                rule: rule.into(),
                cause: cause.into(),
                odd_row,
            });
        }
    }
}

/// What all the relations of one configured table share.
struct Outlet {
    name: String,
    /// For each rule.
    sources: Vec<Arc<Source>>,
    counters: Arc<TableCounters>,
}

struct Known {
    relation: Relation,
    /// Tables of which it seems to have been a leaf, although the catalog does not say so.
    departed_from: Vec<usize>,
    /// By table. `None` until a row needs it, and again after each look at the catalog.
    bound: Option<Vec<(usize, Bound)>>,
}

pub struct Decoder {
    config: Arc<Config>,
    board: Arc<Board>,
    catalog: Arc<Catalog>,
    outlets: Vec<Outlet>,
    outbox: Outlet,
    relations: HashMap<u32, Known>,
    transaction: Option<Transaction>,
    decoded: Decoded,
    last_notice: Option<Instant>,
}

/// What the caller must do before the next message.
#[must_use]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Continue,
    /// Call `take`: the batch is full.
    Take,
    /// Call `identify` with this relation.
    Identify(u32),
    /// A relation's columns or identity have changed, so this is a good time to look at the catalog.
    Altered,
}

impl Decoder {
    /// Commits before `start` are passed over.
    pub fn new(config: Arc<Config>, board: Arc<Board>, catalog: Arc<Catalog>, start: Lsn) -> Self {
        let outlet = |name: String, regions: Vec<Option<Vec<String>>>| {
            let sources =
                regions.into_iter().map(|regions| Arc::new(Source { table: name.clone(), regions })).collect();
            Outlet { counters: board.table(&name), name, sources }
        };
        let of_table = |table: &Table| {
            outlet(table.name.to_string(), table.rules.iter().map(|rule| rule.regions.clone()).collect())
        };
        Self {
            outlets: config.tables.iter().map(of_table).collect(),
            outbox: outlet(OUTBOX.into(), vec![None]),
            config,
            board,
            catalog,
            relations: HashMap::new(),
            transaction: None,
            decoded: Decoded { received: start, ..Decoded::default() },
            last_notice: None,
        }
    }

    pub fn set_catalog(&mut self, catalog: &Arc<Catalog>) {
        if !Arc::ptr_eq(&self.catalog, catalog) {
            self.catalog = catalog.clone();
            self.relations.values_mut().for_each(|known| known.bound = None);
        }
    }

    pub fn received(&self) -> Lsn {
        self.decoded.received
    }

    /// The commit whose changes are arriving.
    pub fn open_commit(&self) -> Option<Commit> {
        self.transaction.map(|transaction| transaction.commit)
    }

    /// Takes the server's word that it has sent every commit before `position`, unless one is still arriving.
    pub fn reach(&mut self, position: Lsn) {
        if self.transaction.is_none() {
            self.decoded.received = self.decoded.received.max(position);
        }
    }

    /// Prepares for a new connection, which sends an unfinished transaction again from its start.
    pub fn interrupt(&mut self) {
        self.transaction = None;
    }

    pub fn take(&mut self) -> Decoded {
        let received = self.decoded.received;
        std::mem::replace(&mut self.decoded, Decoded { received, ..Decoded::default() })
    }

    pub fn decode(&mut self, bytes: &[u8]) -> Result<Next, Malformed> {
        match Message::parse(bytes)? {
            Message::Begin { commit, xid } => self.transaction = Some(Transaction { xid, commit }),
            Message::Commit { end } => {
                self.transaction.take().ok_or(Malformed)?;
                self.reach(end);
            }
            Message::Relation(relation) => return Ok(self.meet(relation)),
            Message::Insert { relation, new } => self.row(relation, None, Some(new), true)?,
            Message::Update { relation, old, new } => self.row(relation, old, Some(new), false)?,
            Message::Delete { relation, old } => self.row(relation, Some(old), None, false)?,
            Message::Truncate { relations } => {
                let tables: Vec<_> =
                    relations.iter().flat_map(|&relation| self.catalog.tables_of(relation)).copied().collect();
                self.purge_tables(&tables, "it was truncated")?;
            }
            Message::Logical { prefix: b"pgsqueal", transactional: true, content } => self.outbox_key(content)?,
            Message::Logical { prefix: b"pgsqueal", .. } => {
                self.notice("an outbox message outside a transaction was ignored")
            }
            Message::Logical { .. } | Message::Origin | Message::Type => {}
        }
        Ok(if self.decoded.batch.size() >= BATCH_BYTES { Next::Take } else { Next::Continue })
    }

    /// The open transaction, unless it has been decoded before.
    fn new_transaction(&self) -> Result<Option<Transaction>, Malformed> {
        let transaction = self.transaction.ok_or(Malformed)?;
        Ok((transaction.commit.lsn >= self.decoded.received).then_some(transaction))
    }

    fn meet(&mut self, relation: Relation) -> Next {
        let oid = relation.oid;
        let altered = self.relations.get(&oid).is_some_and(|known| known.relation != relation);
        self.relations.insert(oid, Known { relation, departed_from: Vec::new(), bound: None });
        match self.catalog.tables_of(oid) {
            [] => Next::Identify(oid),
            _ if altered => Next::Altered,
            _ => Next::Continue,
        }
    }

    /// Asks the server about a relation that the catalog did not know. If it returns true, load the catalog again and
    /// pass it to `set_catalog` before the next message.
    pub async fn identify(&mut self, sql: &Sql, relation: u32) -> Result<bool> {
        let xid = self.transaction.ok_or(Malformed)?.xid;
        // The transaction that made the relation can be streamed a moment before others see it.
        for _ in 0..50 {
            if timely(sql.query_one(Snapshot::QUERY, &[])).await?.get::<_, &str>(0).parse::<Snapshot>()?.shows(xid) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let known = self.relations.get_mut(&relation).ok_or(Malformed)?;
        let columns: Vec<_> = known.relation.columns.iter().map(|column| column.name.as_str()).collect();
        match self.catalog.identify(sql, relation, &columns).await? {
            Stranger::Ours => return Ok(true),
            Stranger::Unrelated => {}
            Stranger::Departed(tables) => {
                known.departed_from.clone_from(&tables);
                self.purge_tables(&tables, "a partition came and went")?;
            }
        }
        Ok(false)
    }

    fn purge_tables(&mut self, tables: &[usize], cause: &str) -> Result<(), Malformed> {
        let Some(transaction) = self.new_transaction()? else { return Ok(()) };
        for &table in tables {
            for rule in &self.config.tables[table].rules {
                self.decoded.purge(transaction, &self.outlets[table].name, rule.text(), cause, false);
            }
        }
        Ok(())
    }

    fn row(&mut self, relation: u32, old: Option<Tuple>, new: Option<Tuple>, inserted: bool) -> Result<(), Malformed> {
        let Some(transaction) = self.new_transaction()? else { return Ok(()) };
        let Known { relation, departed_from, bound } = self.relations.get_mut(&relation).ok_or(Malformed)?;
        let (mut old_values, mut new_values) = (Values::new(), Values::new());
        for (tuple, values) in [(old, &mut old_values), (new, &mut new_values)] {
            if let Some(tuple) = tuple {
                tuple.read_into(values);
                if values.len() != relation.columns.len() {
                    return Err(Malformed);
                }
            }
        }
        for (table, bound) in bound.get_or_insert_with(|| bind(&self.config, &self.catalog, relation, departed_from)) {
            let change = match new {
                None => Change::Delete { old: &old_values },
                Some(_) if inserted => Change::Insert { new: &new_values },
                Some(_) => Change::Update { old: old.map(|_| &old_values[..]), new: &new_values },
            };
            let (outlet, table) = (&self.outlets[*table], &self.config.tables[*table]);
            let mut sink = RowSink { decoded: &mut self.decoded, transaction, outlet, table, keys: 0 };
            bound.keys(change, &mut sink);
            outlet.counters.add(1, sink.keys);
        }
        Ok(())
    }

    fn outbox_key(&mut self, key: &[u8]) -> Result<(), Malformed> {
        let Some(transaction) = self.new_transaction()? else { return Ok(()) };
        let prefix = self.config.outbox.prefixes.iter().find(|prefix| key.starts_with(prefix.as_bytes()));
        let honoured = prefix.is_some() && key.len() <= MAX_KEY_BYTES;
        self.outbox.counters.add(1, honoured.into());
        match prefix {
            _ if honoured => self.decoded.key(transaction, &self.outbox.sources[0], key),
            Some(prefix) => {
                let cause = format!("a key is longer than {MAX_KEY_BYTES} bytes");
                self.decoded.purge(transaction, OUTBOX, prefix, &cause, true);
            }
            None => self.notice("pgsqueal.invalidate was given a key outside outbox.prefixes, which was ignored"),
        }
        Ok(())
    }

    /// Any database user can cause these, so they must not flood the log.
    fn notice(&mut self, text: &str) {
        if self.last_notice.is_none_or(|last| last.elapsed() > NOTICE_EVERY) {
            self.last_notice = Some(Instant::now());
            self.board.incident(Incident::Notice, None, text);
        }
    }
}

fn bind(config: &Config, catalog: &Catalog, relation: &Relation, departed_from: &[usize]) -> Vec<(usize, Bound)> {
    let columns = relation.columns.iter().map(|column| Column {
        name: &column.name,
        ty: catalog.column_type(column.type_oid),
        in_identity: column.in_identity,
    });
    let columns: Vec<_> = columns.collect();
    let tables = Some(catalog.tables_of(relation.oid)).filter(|tables| !tables.is_empty()).unwrap_or(departed_from);
    tables.iter().map(|&table| (table, Bound::new(&config.tables[table].rules, &columns))).collect()
}

struct RowSink<'a> {
    decoded: &'a mut Decoded,
    transaction: Transaction,
    outlet: &'a Outlet,
    table: &'a Table,
    keys: u64,
}

impl Sink for RowSink<'_> {
    fn key(&mut self, rule: usize, key: &[u8]) {
        self.keys += 1;
        self.decoded.key(self.transaction, &self.outlet.sources[rule], key);
    }

    fn unknowable(&mut self, rule: usize, cause: &str) {
        self.decoded.purge(self.transaction, &self.outlet.name, self.table.rules[rule].text(), cause, true);
    }
}
