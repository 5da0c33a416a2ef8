//! The fence: PostgreSQL streams a commit before other connections see it, so ask until they do.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::failure::Result;
use crate::postgres::connect::{Sql, timely};
use crate::postgres::snapshot::Snapshot;

/// A commit is hidden for microseconds as a rule, which is less than any timer.
const EAGER_LOOKS: u64 = 4;
const LONGEST_PAUSE_MS: u64 = 20;

pub async fn run(shared: Rc<Shared>, sql: Sql) -> Result<()> {
    let query = timely(sql.prepare(Snapshot::QUERY)).await?;
    let mut fruitless = 0;
    loop {
        while !shared.visibility.borrow().is_waiting() {
            shared.unseen.notified().await;
        }
        let snapshot = timely(sql.query_one(&query, &[])).await?.get::<_, &str>(0).parse()?;
        let moved = {
            let mut visibility = shared.visibility.borrow_mut();
            let before = visibility.visible().position;
            visibility.observe(snapshot, Instant::now(), |wait| shared.board.fence_waited(wait));
            visibility.visible().position > before
        };
        fruitless = if moved { 0 } else { fruitless + 1 };
        if moved {
            shared.progress.send_replace(());
        } else if fruitless > EAGER_LOOKS {
            tokio::time::sleep(Duration::from_millis((fruitless / EAGER_LOOKS - 1).min(LONGEST_PAUSE_MS))).await;
        }
    }
}
