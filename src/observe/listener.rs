//! The HTTP thread. It shares no runtime with the delete path, and what clients can make it hold is bounded.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

use super::{Board, lock, routes};
use crate::failure::{Failure, Result};
use crate::retry::Retry;

/// Half of the usual limit on descriptors, and more than `/wait` can fill.
const MAX_CONNECTIONS: usize = 2 * routes::MAX_WAITERS;
const MAX_HEAD_BYTES: usize = 16 * 1024;
/// For a request's head to arrive; it also ends an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts the thread. Two instances on one host may share a configuration, so a port in use is tried until it is free.
pub fn serve(board: Arc<Board>, listen: SocketAddr) -> Result<()> {
    let cannot = |error| Failure::refused(format!("cannot serve HTTP on {listen}: {error}"));
    let bound = match std::net::TcpListener::bind(listen) {
        Ok(listener) => Some(listener),
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            tracing::warn!("{listen} is in use: HTTP starts once it is free");
            None
        }
        Err(error) => return Err(cannot(error).fix("set [http] listen to an address of this host, or to \"off\"")),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(cannot)?;
    let adopt = |listener: std::net::TcpListener| {
        let _context = runtime.enter();
        listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener))
    };
    let bound = bound.map(adopt).transpose().map_err(cannot)?;
    let work = async move {
        let listener = match bound {
            Some(listener) => listener,
            None => bind_when_free(listen).await,
        };
        tracing::info!("serving http://{}", listener.local_addr().unwrap_or(listen));
        accept(listener, routes::router(board)).await;
    };
    std::thread::Builder::new().name("http".to_owned()).spawn(move || runtime.block_on(work)).map_err(cannot)?;
    Ok(())
}

async fn bind_when_free(listen: SocketAddr) -> TcpListener {
    let mut retry = Retry::default();
    loop {
        retry.wait().await;
        if let Ok(listener) = TcpListener::bind(listen).await {
            return listener;
        }
    }
}

/// Ordered by who is first to lose the connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    /// The client has yet to ask, or to read the answer.
    Idle(Instant),
    Answering(Instant),
}

struct Connection {
    task: JoinHandle<()>,
    activity: Arc<Mutex<Activity>>,
}

async fn accept(listener: TcpListener, router: Router) {
    let mut open: Vec<Connection> = Vec::new();
    let mut retry = Retry::default();
    loop {
        let accepted = listener.accept().await;
        open.retain(|connection| !connection.task.is_finished());
        // Refusing newcomers would let idle sockets lock out the liveness probe, and so have the daemon killed.
        if open.len() >= MAX_CONNECTIONS || accepted.is_err() {
            evict_one(&mut open).await;
        }
        let Ok((stream, _)) = accepted else {
            retry.wait().await;
            continue;
        };
        retry.reset();
        let activity = Arc::new(Mutex::new(Activity::Idle(Instant::now())));
        open.push(Connection { task: tokio::spawn(converse(stream, router.clone(), activity.clone())), activity });
    }
}

async fn evict_one(open: &mut Vec<Connection>) {
    if let Some(index) = (0..open.len()).min_by_key(|&index| *lock(&open[index].activity)) {
        let task = open.swap_remove(index).task;
        task.abort();
        // Its descriptor is closed by the time it has ended.
        drop(task.await);
    }
}

async fn converse(stream: TcpStream, router: Router, activity: Arc<Mutex<Activity>>) {
    drop(stream.set_nodelay(true));
    let routes = TowerToHyperService::new(router);
    let service = service_fn(move |request| {
        let (answer, activity) = (routes.call(request), activity.clone());
        async move {
            *lock(&activity) = Activity::Answering(Instant::now());
            let response = answer.await;
            *lock(&activity) = Activity::Idle(Instant::now());
            response
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    if let Err(error) = http.serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!("an HTTP connection ended: {error}");
    }
}
