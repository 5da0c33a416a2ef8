//! The HTTP paths. All are read-only.

use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::board::View;
use super::markers::Markers;
use super::status::{Phase, Status, rounded};
use super::wait::{self, Unmet};
use super::{Board, lock, metrics, report};
use crate::lsn::Lsn;

pub const MAX_WAITERS: usize = 256;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// Without a beat for this long, the delete path's thread is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(10);

const PAGE: &str = concat!(
    include_str!("page/page.html"),
    "<style>\n",
    include_str!("page/page.css"),
    "</style>\n<script>\n",
    include_str!("page/page.js"),
    "</script>\n",
);
const POLICY: &str =
    "default-src 'none'; connect-src 'self'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'";

pub(super) struct Site {
    pub board: Arc<Board>,
    markers: Mutex<Option<Arc<Markers>>>,
    waiters: Semaphore,
}

#[derive(Deserialize)]
struct Parameters {
    #[serde(default)]
    region: String,
    #[serde(default)]
    lsn: String,
    #[serde(default)]
    timeout: String,
    history: Option<String>,
}

/// A status code with a line of plain text.
type Reply = (StatusCode, String);

fn reply(code: StatusCode, text: impl Display) -> Reply {
    (code, format!("{text}\n"))
}

pub fn router(board: Arc<Board>) -> Router {
    let paths = "the paths are /, /status, /metrics, /healthz, /readyz, /fresh and /wait";
    Router::new()
        .route("/", get(Html(PAGE)))
        .route("/status", get(status))
        .route("/metrics", get(scrape))
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/fresh", get(fresh))
        .route("/wait", get(wait))
        .fallback(reply(StatusCode::NOT_FOUND, paths))
        .layer(middleware::map_response(add_headers))
        .with_state(Arc::new(Site { board, markers: Mutex::default(), waiters: Semaphore::new(MAX_WAITERS) }))
}

async fn add_headers(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    response
}

impl Site {
    /// Only a standby has them.
    pub fn markers(&self, view: &View) -> Option<Arc<Markers>> {
        let mut kept = lock(&self.markers);
        let system_id = view.system_id.filter(|_| view.phase == Phase::Standby);
        kept.take_if(|markers| Some(markers.system_id) != system_id || !Arc::ptr_eq(&markers.config, &view.config));
        let system_id = system_id?;
        Some(kept.get_or_insert_with(|| Arc::new(Markers::new(view.config.clone(), system_id))).clone())
    }

    async fn status(&self, only: Option<&str>) -> Status {
        let view = self.board.view();
        let mut status = report::status(&self.board, &view);
        if let Some(markers) = self.markers(&view) {
            markers.describe(only, &mut status).await;
        }
        status
    }

    /// The region that a request names, or `None` for all.
    fn region<'p>(&self, parameters: &'p Parameters) -> Result<Option<&'p str>, Reply> {
        if parameters.region.is_empty() {
            return Ok(None);
        }
        self.board.view().config.region(&parameters.region).map_err(|failure| reply(StatusCode::NOT_FOUND, failure))?;
        Ok(Some(&parameters.region))
    }
}

async fn status(State(site): State<Arc<Site>>, Query(parameters): Query<Parameters>) -> Json<Status> {
    let mut status = site.status(None).await;
    if parameters.history.is_none() {
        status.regions.iter_mut().for_each(|region| region.history.clear());
    }
    Json(status)
}

async fn scrape(State(site): State<Arc<Site>>) -> Result<impl IntoResponse, Reply> {
    let page = metrics::render(site.board.clone()).map_err(|error| reply(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page))
}

async fn healthz(State(site): State<Arc<Site>>) -> Reply {
    let silence = site.board.view().beat.elapsed();
    if silence > STUCK_AFTER {
        return reply(StatusCode::SERVICE_UNAVAILABLE, format_args!("stuck for {}", rounded(silence)));
    }
    reply(StatusCode::OK, "ok")
}

async fn readyz(State(site): State<Arc<Site>>) -> Reply {
    let view = site.board.view();
    match report::not_ready(&view) {
        Some(failure) => reply(StatusCode::SERVICE_UNAVAILABLE, failure),
        None => reply(StatusCode::OK, view.phase.describe()),
    }
}

async fn fresh(State(site): State<Arc<Site>>, Query(parameters): Query<Parameters>) -> Result<Reply, Reply> {
    let only = site.region(&parameters)?;
    let Status { mut causes, mut regions, .. } = site.status(only).await;
    regions.retain(|region| only.is_none_or(|only| only == region.name));
    if !regions.is_empty() && regions.iter().all(|region| region.fresh) {
        return Ok(reply(StatusCode::OK, "fresh"));
    }
    for region in regions {
        causes.extend(region.causes.into_iter().map(|cause| cause.about(format_args!("region {}", region.name))));
    }
    Err((StatusCode::SERVICE_UNAVAILABLE, causes.iter().map(|cause| format!("{cause}\n")).collect()))
}

async fn wait(State(site): State<Arc<Site>>, Query(parameters): Query<Parameters>) -> Result<Reply, Reply> {
    let refuse = |cause: &dyn Display| reply(StatusCode::BAD_REQUEST, cause);
    let only = site.region(&parameters)?;
    if parameters.lsn.is_empty() {
        return Err(refuse(&"lsn is missing: pass the result of SELECT pg_current_wal_insert_lsn(), run after COMMIT"));
    }
    let lsn: Lsn = parameters.lsn.parse().map_err(|error| refuse(&error))?;
    let timeout = match parameters.timeout.as_str() {
        "" => DEFAULT_TIMEOUT,
        text => wait::parse_timeout(text).map_err(|failure| refuse(&failure))?,
    };
    if timeout > wait::MAX_TIMEOUT {
        return Err(refuse(&format_args!("the longest timeout is {}", rounded(wait::MAX_TIMEOUT))));
    }
    let crowded = |_| reply(StatusCode::TOO_MANY_REQUESTS, format_args!("{MAX_WAITERS} requests are waiting already"));
    let _place = site.waiters.try_acquire().map_err(crowded)?;
    match wait::until_deleted(&site, only, lsn, timeout).await {
        Ok(()) => Ok(reply(StatusCode::OK, format_args!("deleted up to {lsn}"))),
        Err(Unmet::Blind(failure)) => Err(reply(StatusCode::SERVICE_UNAVAILABLE, failure)),
        Err(Unmet::Behind(failure)) => Err(reply(StatusCode::GATEWAY_TIMEOUT, failure)),
    }
}
