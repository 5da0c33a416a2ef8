//! Times the daemon on throwaway servers, beside any other invalidator. `scripts/bench --help` says how.

mod backlog;
mod chart;
mod cost;
mod live;
mod rig;
mod tools;

#[allow(dead_code, reason = "the benchmark needs only a part of what the tests do")]
#[path = "../../tests/suite/topologies/servers.rs"]
mod servers;
#[allow(dead_code, unused_imports, reason = "the benchmark needs only a part of what the tests do")]
#[path = "../../tests/suite/support/mod.rs"]
mod support;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use self::backlog::Shape;
use self::chart::Bar;
use self::rig::{Contender, Figures};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Workload {
    /// A backlog of 300,000 one-row transactions
    Oltp,
    /// One update of 1,000,000 rows
    Bulk,
    /// 200,000 rows of 1.6 kB, 100 to a transaction
    Wide,
    /// From commit to delete at 1,000 commits a second
    Live,
    /// Keys that plain cache-aside readers leave stale
    Race,
    /// Start-up, memory and CPU with nothing to do, and a standby's takeover
    Idle,
    /// wide, with postgres.key_columns_only
    KeyColumns,
    /// oltp, as a role with no temp_file_limit, for which a backlog is streamed
    Streamed,
    /// oltp, to eight regions
    EightRegions,
    /// oltp, to a region 50 ms away
    Far,
    /// oltp, to a cluster of three shards
    Cluster,
    /// oltp, with TLS on both sides
    Tls,
    /// oltp, over 2,000 partitions beside 500 other tables
    ManyTables,
    /// oltp, with ten keys a row and filters
    TenKeys,
    /// oltp, all on one row
    HotRow,
    /// A region is down through 10,000,000 keys; then status, why, the catch-up and replay
    Outage,
    /// Purging 1,000,000 keys among 10,000,000
    Purge,
    /// pgbench's rate with no consumer, with one that only reads, and with pgsqueal
    PrimaryCost,
}

const COMPARED: [Workload; 5] = [Workload::Oltp, Workload::Bulk, Workload::Wide, Workload::Live, Workload::Race];

/// Prints a JSON line of medians for each workload and contender
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Options {
    /// The default is the first five, which peers run too
    workloads: Vec<Workload>,
    /// Another invalidator. It must delete record:<id> when a row of operational_records changes. Its shell command is
    /// given $PGHOST, $PGPORT, $PGUSER, $PGDATABASE, $SLOT, $PUBLICATION and $REDIS_PORT; slot and publication exist
    #[arg(long, value_name = "NAME=COMMAND")]
    peer: Vec<String>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Multiplies the number of rows and keys
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Also draw the backlog rates, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

fn measure(workload: Workload, contender: &Contender, scale: f64) -> Figures {
    let scaled = |count: u64| (count as f64 * scale) as u64;
    let oltp = Shape { rows: scaled(300_000), per_commit: 1, width: 32 };
    let wide = Shape { rows: scaled(200_000), per_commit: 100, width: 1600 };
    match workload {
        Workload::Oltp => backlog::plain(contender, oltp, ""),
        Workload::Bulk => {
            backlog::plain(contender, Shape { rows: scaled(1_000_000), per_commit: scaled(1_000_000), ..oltp }, "")
        }
        Workload::Wide => backlog::plain(contender, wide, ""),
        Workload::Live => live::delay(contender),
        Workload::Race => live::race(contender),
        Workload::Idle => cost::idle(),
        Workload::KeyColumns => backlog::plain(contender, wide, "postgres.key_columns_only = true"),
        Workload::Streamed => backlog::streamed(oltp),
        Workload::EightRegions => backlog::eight_regions(oltp),
        Workload::Far => backlog::far(oltp),
        Workload::Cluster => backlog::cluster(oltp),
        Workload::Tls => backlog::tls(oltp),
        Workload::ManyTables => backlog::many_tables(oltp),
        Workload::TenKeys => backlog::ten_keys(oltp),
        Workload::HotRow => backlog::hot_row(oltp),
        Workload::Outage => tools::outage(scaled(1_000_000)),
        Workload::Purge => tools::purge(scaled(1_000_000)),
        Workload::PrimaryCost => cost::on_the_primary(),
    }
}

fn main() {
    let options = Options::parse();
    let peers = options.peer.iter().map(|peer| {
        let (name, command) = peer.split_once('=').expect("a peer is NAME=COMMAND");
        Contender { name, command: Some(command) }
    });
    let contenders: Vec<_> = [rig::PGSQUEAL].into_iter().chain(peers).collect();
    let mut bars = Vec::new();
    for &workload in if options.workloads.is_empty() { &COMPARED[..] } else { &options.workloads } {
        let contenders = if COMPARED.contains(&workload) { &contenders[..] } else { &contenders[..1] };
        let label = workload.to_possible_value().unwrap().get_name().to_owned();
        // Taking turns spreads a drifting machine over all of them.
        let round = |_| contenders.iter().map(|contender| measure(workload, contender, options.scale)).collect();
        let rounds: Vec<Vec<Figures>> = (0..options.rounds).map(round).collect();
        for (turn, contender) in contenders.iter().enumerate() {
            let mut line =
                format!(r#""workload": "{label}", "contender": {}"#, serde_json::Value::from(contender.name));
            for (index, &(name, _)) in rounds[0][turn].iter().enumerate() {
                let median = rig::quantile(rounds.iter().map(|round| round[turn][index].1).collect(), 0.5);
                line += &format!(r#", "{name}": {median:.*}"#, if median < 100.0 { 2 } else { 0 });
                if name == "rows_per_s" {
                    bars.push(Bar { workload: label.clone(), contender: contender.name, rows_per_s: median });
                }
            }
            println!("{{{line}}}");
        }
    }
    if let Some(file) = &options.chart {
        std::fs::write(file, chart::svg(&bars)).expect("the chart's file can be written");
    }
}
