//! Follows the replay position of the standbys that a region's readers fill from.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::state::Lane;
use crate::daemon::watermarks::Readable;
use crate::failure::{Failure, Result};
use crate::lsn::Lsn;
use crate::postgres::server::{self, Replay};
use crate::retry::Retry;

const IDLE_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE_MS: u64 = 50;

pub async fn run(lane: Rc<Lane>) {
    let replicas = &lane.region().postgres_replicas;
    let troubled = RefCell::new(vec![true; replicas.len()]);
    let report = |index: usize, trouble: Option<Failure>| {
        let mut troubled = troubled.borrow_mut();
        let before = std::mem::replace(&mut troubled[index], trouble.is_some());
        if trouble.is_some() || before && !troubled.contains(&true) {
            lane.board.set_replica_trouble(trouble);
        }
    };
    let (lane, report) = (&lane, &report);
    join_all(replicas.iter().enumerate().map(|(index, address)| async move {
        let mut retry = Retry::default();
        loop {
            let Err(failure) = follow(lane, index, || report(index, None)).await;
            report(index, Some(failure.about(format_args!("replica {address}"))));
            retry.wait().await;
        }
    }))
    .await;
}

async fn follow(lane: &Lane, index: usize, answered: impl Fn()) -> Result<Infallible> {
    let sql = lane.region().postgres_replicas[index].any().await?;
    let replay = Replay::prepare(&sql, &lane.shared.facts).await?;
    let watch = async {
        let mut progress = lane.shared.progress.subscribe();
        let mut fruitless = 0;
        loop {
            let position = replay.position().await?;
            answered();
            if position != lane.replayed.borrow()[index].position {
                lane.replayed.borrow_mut()[index] = Readable { position, at: Instant::now() };
                lane.shared.progress.send_replace(());
                fruitless = 0;
            }
            if position < wanted(lane) {
                sleep(Duration::from_millis((fruitless / 4).min(LONGEST_PAUSE_MS))).await;
                fruitless += 1;
            } else {
                let _ = timeout(IDLE_PAUSE, progress.wait_for(|()| position < wanted(lane))).await;
            }
        }
    };
    tokio::select! {
        failed = watch => failed,
        failure = server::shutdown_begun(sql.server()) => Err(failure),
    }
}

fn wanted(lane: &Lane) -> Lsn {
    lane.shared.feed.borrow().frontier().max(lane.awaited.get())
}
