//! A load's place under `max_loads`. A loader gives it up while it waits for another key, whose load needs one too.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

tokio::task_local! {
    static PLACE: Arc<Place>;
}

struct Place {
    loads: Arc<Semaphore>,
    state: Mutex<State>,
    /// Two reads that end together must not each queue for a permit: the second would wait for the first's.
    returning: tokio::sync::Mutex<()>,
}

struct State {
    permit: Option<OwnedSemaphorePermit>,
    /// The loader's own reads that have missed and not ended.
    absences: usize,
}

/// Runs a loader in this place.
pub(super) async fn occupy<T>(permit: OwnedSemaphorePermit, loader: impl Future<Output = T>) -> T {
    let (loads, state) = (permit.semaphore().clone(), Mutex::new(State { permit: Some(permit), absences: 0 }));
    PLACE.scope(Arc::new(Place { loads, state, returning: tokio::sync::Mutex::default() }), loader).await
}

/// Waits for a load. If a loader is calling, its place is free meanwhile, and it queues for one again afterwards.
pub(super) async fn step_aside<T>(load: impl Future<Output = T>) -> T {
    let Ok(place) = PLACE.try_with(Arc::clone) else { return load.await };
    let absence = Absence::begin(&place);
    let result = load.await;
    drop(absence);
    let _turn = place.returning.lock().await;
    if matches!(*place.state.lock().unwrap(), State { permit: None, absences: 0 }) {
        let permit = place.loads.clone().acquire_owned().await.ok();
        let mut state = place.state.lock().unwrap();
        state.permit = permit.filter(|_| state.absences == 0);
    }
    result
}

/// It also ends if the read is cancelled. The loader then goes on without a place, since a drop cannot wait.
struct Absence<'a>(&'a Place);

impl<'a> Absence<'a> {
    fn begin(place: &'a Place) -> Self {
        let mut state = place.state.lock().unwrap();
        *state = State { permit: None, absences: state.absences + 1 };
        Self(place)
    }
}

impl Drop for Absence<'_> {
    fn drop(&mut self) {
        self.0.state.lock().unwrap().absences -= 1;
    }
}
