//! Whether changes have been missed since the checkpoint. No I/O.

use crate::config::OnFailover;
use crate::lsn::Lsn;
use crate::postgres::checkpoint::Checkpoint;
use crate::postgres::server::Facts;

pub struct Evidence<'a> {
    pub stored: &'a Checkpoint,
    pub facts: &'a Facts,
    pub same_history: bool,
    pub slot_position: Lsn,
    /// Why the slot has to be replaced, if it has to.
    pub unusable: Option<&'a str>,
    /// The last counter that the journal has seen, and the end of its record.
    pub journal: Option<(u64, Lsn)>,
    pub marker_is_ahead: bool,
    pub crashed: bool,
    pub on_failover: &'a OnFailover,
}

impl Evidence<'_> {
    /// The last checkpoints need not have reached the promoted standby, so a counter that went back proves nothing.
    pub fn continues_after_failover(&self) -> bool {
        self.stored.timeline != self.facts.timeline && matches!(self.on_failover, OnFailover::Continue)
    }

    /// The cause of the gap, if there is one.
    pub fn gap(&self) -> Option<String> {
        let Self { stored, facts, .. } = self;
        let continues = self.continues_after_failover();
        Some(if !self.same_history {
            "this is another database system than the one that the checkpoint was written on".to_owned()
        } else if stored.timeline != facts.timeline && !continues {
            format!(
                "the database has failed over or was recovered, from timeline {} to {}",
                stored.timeline, facts.timeline
            )
        } else if let Some(cause) = self.unusable {
            cause.to_owned()
        } else if self.crashed && facts.commits_asynchronously {
            "PostgreSQL crashed with synchronous_commit off, so readers may have cached commits that it lost".to_owned()
        } else if continues {
            return None;
        } else if self.slot_position > stored.confirmed {
            format!("the slot is at {}, ahead of the checkpoint at {}", self.slot_position, stored.confirmed)
        } else if self.journal.is_some_and(|(counter, end)| counter > stored.counter || end > facts.inserted) {
            "the database was restored: the journal has seen more than it holds".to_owned()
        } else if self.marker_is_ahead {
            "the database was restored: a region has seen a later checkpoint than it holds".to_owned()
        } else {
            return None;
        })
    }
}
