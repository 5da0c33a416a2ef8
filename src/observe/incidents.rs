//! The latest incidents, kept for `status` and the page.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::lock;
use super::status::{self, Event};

const KEPT: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Incident {
    Gap,
    Purge,
    /// Redis went back in time.
    Rollback,
    Reload,
    Notice,
    Trouble,
    Recovery,
}

impl Incident {
    pub fn name(self) -> &'static str {
        match self {
            Self::Gap => "gap",
            Self::Purge => "purge",
            Self::Rollback => "rollback",
            Self::Reload => "reload",
            Self::Notice => "notice",
            Self::Trouble => "trouble",
            Self::Recovery => "recovery",
        }
    }
}

#[derive(Default)]
pub struct Incidents(Mutex<VecDeque<Event>>);

impl Incidents {
    pub fn keep(&self, kind: Incident, region: Option<&str>, cause: String) {
        let event = Event { at: status::timestamp(SystemTime::now()), kind, region: region.map(str::to_owned), cause };
        let mut events = lock(&self.0);
        events.truncate(KEPT - 1);
        events.push_front(event);
    }

    pub fn newest_first(&self) -> Vec<Event> {
        lock(&self.0).iter().cloned().collect()
    }
}
