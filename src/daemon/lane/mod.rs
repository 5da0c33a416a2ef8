//! A lane: the one owner of a region's connection, retries, health and position.

mod debts;
mod delivery;
mod markers;
mod purger;
mod replicas;
mod state;
mod window;

use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

pub use self::debts::Stage;
use self::delivery::Delivery;
use self::markers::Markers;
pub use self::state::Lane;
use self::state::Work;
use super::recorder::Recorder;
use crate::failure::Result;
use crate::lsn::Lsn;
use crate::region::Link;
use crate::retry::Retry;

/// A connection that lasted this long was healthy, so the next is tried at once.
const STEADY: Duration = Duration::from_secs(6);

/// Starts a lane's tasks. The feed begins at `start`.
pub fn spawn(tasks: &mut JoinSet<()>, lane: &Rc<Lane>, journal: &Rc<Recorder>, start: Lsn) {
    tasks.spawn_local(deliver(lane.clone(), journal.clone(), start));
    tasks.spawn_local(purger::settle(lane.clone()));
    tasks.spawn_local(purger::run(lane.clone()));
    tasks.spawn_local(replicas::run(lane.clone()));
}

async fn deliver(lane: Rc<Lane>, journal: Rc<Recorder>, start: Lsn) {
    let mut delivery = Delivery::new(lane.clone(), journal, start).await;
    let markers = Markers::new(lane.clone());
    let mut retry = Retry::default();
    loop {
        let began = Instant::now();
        let Err(failure) = session(&lane, &markers, &mut delivery).await;
        lane.set_trouble(Work::Deleting, Some(failure));
        delivery.interrupt();
        if began.elapsed() > STEADY {
            retry.reset();
        }
        retry.wait().await;
    }
}

async fn session(lane: &Lane, markers: &Markers, delivery: &mut Delivery) -> Result<Infallible> {
    let link = Link::connect(&lane.region().address).await?;
    let mut primaries = link.primaries().await?;
    loop {
        markers.judge(&link, &primaries, delivery).await?;
        primaries = tokio::select! {
            biased;
            failed = delivery.run(&link) => return failed,
            changed = markers.maintain(&link, &primaries) => changed?,
        };
        delivery.interrupt();
    }
}
