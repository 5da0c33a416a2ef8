//! One load at a time for each key, and the rule for who may share its result.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::Error;

/// A point in this process's order of events. Unlike a clock it has no ties.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tick(u64);

impl Tick {
    pub fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, SeqCst))
    }
}

#[derive(Clone)]
pub(super) enum Outcome {
    /// Good for callers that arrived before its load began, or before Redis was sent a command which showed that no
    /// delete had come since. A later caller may know of a commit that this value lacks.
    Value {
        json: Bytes,
        loaded: Option<Tick>,
        confirmed: Option<Tick>,
    },
    Failed(Arc<dyn Any + Send + Sync>),
    TimedOut,
    /// Nothing to share: each follower starts over.
    Void,
}

impl<E: Send + Sync + 'static> From<&Error<E>> for Outcome {
    fn from(error: &Error<E>) -> Self {
        match error {
            Error::Load(error) => Self::Failed(error.clone()),
            Error::TimedOut => Self::TimedOut,
        }
    }
}

#[derive(Default)]
pub(super) struct Flights(Mutex<HashMap<Arc<str>, watch::Receiver<Option<Outcome>>>>);

pub(super) enum Seat {
    Leader(Flight),
    Follower(Follower),
}

/// The right to load a key. After it has concluded, and until it is dropped, it holds off only refreshes.
pub(super) struct Flight {
    pub key: Arc<str>,
    outcome: watch::Sender<Option<Outcome>>,
    flights: Arc<Flights>,
}

pub(super) struct Follower(watch::Receiver<Option<Outcome>>);

impl Flights {
    pub fn join(self: &Arc<Self>, key: &str) -> Seat {
        let mut flights = self.0.lock().unwrap();
        if let Some(flight) = flights.get(key).filter(|flight| flight.borrow().is_none()) {
            return Seat::Follower(Follower(flight.clone()));
        }
        let flight = self.flight(key);
        flights.insert(flight.key.clone(), flight.outcome.subscribe());
        Seat::Leader(flight)
    }

    pub fn start_if_idle(self: &Arc<Self>, key: &str) -> Option<Flight> {
        let mut flights = self.0.lock().unwrap();
        let flight = (!flights.contains_key(key)).then(|| self.flight(key))?;
        flights.insert(flight.key.clone(), flight.outcome.subscribe());
        Some(flight)
    }

    fn flight(self: &Arc<Self>, key: &str) -> Flight {
        Flight { key: key.into(), outcome: watch::Sender::new(None), flights: self.clone() }
    }
}

impl Flight {
    pub fn conclude(&self, outcome: Outcome) {
        self.outcome.send_replace(Some(outcome));
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let mut flights = self.flights.0.lock().unwrap();
        if flights.get(&self.key).is_some_and(|current| current.same_channel(&self.outcome.subscribe())) {
            flights.remove(&self.key);
        }
    }
}

impl Follower {
    /// `None` if this caller has to start over. Redis's word counts only while it is `trusted` to get its deletes.
    pub async fn result<T, E>(mut self, arrived: Tick, trusted: bool) -> Option<Result<T, Error<E>>>
    where
        T: DeserializeOwned,
        E: Send + Sync + 'static,
    {
        let outcome = self.0.wait_for(Option::is_some).await.ok()?.clone()?;
        match outcome {
            Outcome::Value { json, loaded, confirmed } if Some(arrived) < loaded.max(confirmed.filter(|_| trusted)) => {
                serde_json::from_slice(&json).ok().map(Ok)
            }
            Outcome::Failed(error) => error.downcast().ok().map(|error| Err(Error::Load(error))),
            Outcome::TimedOut => Some(Err(Error::TimedOut)),
            Outcome::Value { .. } | Outcome::Void => None,
        }
    }
}
