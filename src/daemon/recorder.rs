//! Writes the feed to the journal in groups, off the delete path, and reads it back for lanes that lag.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;

use super::feed::Recorded;
use super::shared::Shared;
use crate::batch::{Batch, Entry, Seq};
use crate::failure::Failure;
use crate::journal::{CatalogPurge, Group, Origin, Writer};
use crate::lsn::Lsn;
use crate::observe::{Incident, JournalState};

const GROUP_EVERY: Duration = Duration::from_millis(200);
/// An idle journal is still visited, to apply retention.
const VISIT_EVERY: Duration = Duration::from_secs(5);
const RETRY_EVERY: Duration = Duration::from_secs(1);
/// A disk that takes longer counts as broken.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Recorder {
    shared: Rc<Shared>,
    writer: Arc<Mutex<Writer>>,
    catalog_purges: RefCell<Vec<CatalogPurge>>,
    /// Do not wait for the timer.
    pub hurry: Notify,
}

impl Recorder {
    /// What the journal holds from `trusted` on is dropped.
    pub fn new(shared: Rc<Shared>, trusted: Lsn) -> Self {
        let origin = Origin { system_id: shared.facts.system_id, slot: shared.config.postgres.slot.clone() };
        let writer = Arc::new(Mutex::new(Writer::new(shared.config.journal.clone(), origin, trusted)));
        Self { shared, writer, catalog_purges: RefCell::default(), hurry: Notify::new() }
    }

    pub fn group_size(&self) -> usize {
        Writer::group_size(&self.shared.config.journal)
    }

    pub fn note(&self, purge: CatalogPurge) {
        self.catalog_purges.borrow_mut().push(purge);
    }

    /// The number after which a lane must read to get every commit from `position` on, if the journal has them.
    pub async fn locate(&self, position: Lsn) -> Option<Seq> {
        self.on_disk(move |writer| writer.locate(position)).await.flatten()
    }

    /// The entry that holds the batch after `seq`, if the journal has it.
    pub async fn after(&self, seq: Seq) -> Option<Entry> {
        self.on_disk(move |writer| writer.after(seq)).await.flatten()
    }

    /// `None` if the disk does not answer.
    async fn on_disk<T: Send + 'static>(&self, work: impl FnOnce(&mut Writer) -> T + Send + 'static) -> Option<T> {
        let mut task = std::pin::pin!(async {
            // Callers queue here and not on threads, each of which would keep a heap of its own.
            let mut writer = self.writer.clone().lock_owned().await;
            tokio::task::spawn_blocking(move || work(&mut writer)).await
        });
        // In steps, so that a pause of this whole process is not taken for a slow disk.
        for _ in 0..PATIENCE.as_secs() {
            if let Ok(done) = timeout(Duration::from_secs(1), &mut task).await {
                return done.ok();
            }
        }
        None
    }

    pub async fn run(self: Rc<Self>) {
        let (mut written_at, mut counter) = (Instant::now(), self.shared.counter.get());
        loop {
            let _ = timeout(GROUP_EVERY, self.hurry.notified()).await;
            let due = {
                let feed = self.shared.feed.borrow();
                match feed.recorded() {
                    // Calls must not pile up behind a write that hangs.
                    Recorded { position: None, .. } => {
                        written_at.elapsed() > RETRY_EVERY && self.writer.try_lock().is_ok()
                    }
                    Recorded { seq, position: Some(position) } => {
                        (seq, position, counter) != (feed.head(), feed.received(), self.shared.counter.get())
                            || !self.catalog_purges.borrow().is_empty()
                            || written_at.elapsed() > VISIT_EVERY
                    }
                }
            };
            if due {
                counter = self.shared.counter.get();
                self.write_group().await;
                written_at = Instant::now();
            }
        }
    }

    pub async fn write_group(&self) {
        let (mut group, entries) = self.next_group();
        let (recorded, notes) =
            (Recorded { seq: group.entry.last, position: Some(group.entry.upto) }, group.catalog_purges.len());
        let written = self.on_disk(move |writer| {
            entries.iter().for_each(|entry| group.entry.batch.append(&entry.batch, &..));
            (writer.append(&group), writer.take_damage())
        });
        let stuck = || Failure::passing("the journal's disk does not answer");
        let (written, damage) = written.await.unwrap_or_else(|| (Err(stuck()), None));
        if let Some(damage) = damage {
            self.shared.board.incident(Incident::Notice, None, &format!("{}; it begins anew", damage.cause));
        }
        let state = match written {
            Ok((range, bytes)) => {
                self.catalog_purges.borrow_mut().drain(..notes);
                self.shared.consume(|feed| feed.set_recorded(recorded));
                let covers = range.map(|range| (range.start, range.end));
                JournalState { bytes, covers, oldest: range.map(|range| range.since.into()), trouble: None }
            }
            Err(failure) => {
                self.shared.consume(|feed| feed.set_recorded(Recorded { position: None, ..feed.recorded() }));
                JournalState { bytes: 0, covers: None, oldest: None, trouble: Some(failure) }
            }
        };
        self.shared.board.set_journal(state);
    }

    /// The next group, and the entries that are to be joined into its batch.
    fn next_group(&self) -> (Group, Vec<Arc<Entry>>) {
        let feed = self.shared.feed.borrow();
        let before = feed.recorded().seq.max(feed.tail());
        let mut room = self.group_size();
        let fitting = feed.after(before).take_while(|held| {
            let fits = room > 0;
            room = room.saturating_sub(held.entry.batch.size());
            fits
        });
        let entries: Vec<_> = fitting.map(|held| held.entry.clone()).collect();
        let last = before + entries.len() as Seq;
        let upto = match entries.last() {
            Some(entry) if last < feed.head() => {
                self.hurry.notify_one();
                entry.upto
            }
            _ => feed.received(),
        };
        let group = Group {
            from: feed.get(before + 1).map_or(feed.frontier(), |held| held.from),
            entry: Entry { first: before + 1, last, upto, batch: Batch::default() },
            counter: self.shared.counter.get(),
            catalog_purges: self.catalog_purges.borrow().clone(),
        };
        (group, entries)
    }
}
