//! A service over the example table `operational_records`, cached under the rule `record:{id}`.
//!
//! ```text
//! cargo run --example service -- postgres://localhost/app redis://localhost 127.0.0.1:8080
//! curl -X PUT -d hello localhost:8080/records/1
//! curl localhost:8080/records/1
//! ```

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use pgsqueal::cache::{Cache, Options};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio_postgres::{Client, NoTls};

#[derive(Clone)]
struct Service {
    database: Arc<Client>,
    cache: Cache,
}

#[derive(Serialize, Deserialize)]
struct Record {
    id: i64,
    content: String,
    updated_at: String,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [postgres, redis, listen] = &arguments[..] else {
        return Err("usage: service POSTGRES_URL REDIS_URL LISTEN_ADDRESS".into());
    };
    let (database, connection) = tokio_postgres::connect(postgres, NoTls).await?;
    let cache = Cache::connect(redis.parse()?, Options { local_bytes: 16 << 20, ..Options::default() }).await?;
    let routes = Router::new().route("/records/{id}", get(read).put(write));
    let service = routes.with_state(Service { database: Arc::new(database), cache });
    let listener = TcpListener::bind(listen).await?;
    tokio::select! {
        served = axum::serve(listener, service) => Ok(served?),
        ended = connection => Ok(ended?),
    }
}

async fn read(State(service): State<Service>, Path(id): Path<i64>) -> Result<Json<Record>, StatusCode> {
    let record = service.cache.get(&key(id), move || load(service.database, id)).await.map_err(unavailable)?;
    record.map(Json).ok_or(StatusCode::NOT_FOUND)
}

async fn load(database: Arc<Client>, id: i64) -> Result<Option<Record>, tokio_postgres::Error> {
    let sql = "SELECT content, updated_at::text FROM operational_records WHERE id = $1";
    let row = database.query_opt(sql, &[&id]).await?;
    Ok(row.map(|row| Record { id, content: row.get(0), updated_at: row.get(1) }))
}

async fn write(State(service): State<Service>, Path(id): Path<i64>, content: String) -> Result<StatusCode, StatusCode> {
    let sql = "SELECT upsert_operational_record($1, $2)";
    service.database.execute(sql, &[&id, &content]).await.map_err(unavailable)?;
    // Only so that the caller's next read is sure to see this write. The daemon deletes the key either way.
    if let Err(failure) = service.cache.invalidate(&key(id)).await {
        eprintln!("{failure}");
    }
    Ok(StatusCode::NO_CONTENT)
}

fn key(id: i64) -> String {
    format!("record:{id}")
}

fn unavailable(error: impl std::fmt::Display) -> StatusCode {
    eprintln!("{error}");
    StatusCode::SERVICE_UNAVAILABLE
}
