//! `/metrics`, in the Prometheus text format, read off the board at each scrape.

use std::fmt;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::board::View;
use super::region::Counters;
use super::status::{self, Phase, Status};
use super::{Board, Pass, report};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const PASSES: [(Pass, &str); 3] = [(Pass::Early, "early"), (Pass::First, "first"), (Pass::Sweep, "sweep")];

pub fn delay_histogram() -> Histogram {
    Histogram::new([
        0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0,
    ])
}

pub fn render(board: Arc<Board>) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("pgsqueal");
    registry.register_collector(Box::new(Scrape(board)));
    let mut page = String::new();
    text::encode_registry(&mut page, &registry)?;
    Ok(page)
}

struct Scrape(Arc<Board>);

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (board, view) = (&self.0, self.0.view());
        let status = report::status(board, &view);
        let mut page = Page(encoder);
        page.instance(board, &status)?;
        // A standby has no gauges of the stream or the regions, so that alerts see only the active instance's.
        if view.phase != Phase::Standby {
            page.stream(&view, &status)?;
            page.region_gauges(&view, &status)?;
        }
        page.region_counters(&view)?;
        let tables = || view.tables.iter().map(|(name, counters)| (vec![("table", name.as_str())], counters));
        page.numbers("table_rows_total", "Changed rows read.", tables().map(|(at, it)| (at, it.rows.get() as f64)))?;
        page.numbers("table_keys_total", "Keys made of them.", tables().map(|(at, it)| (at, it.keys.get() as f64)))
    }
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn instance(&mut self, board: &Board, status: &Status) -> fmt::Result {
        let labels = vec![("version", status.version.as_str()), ("slot", status.postgres.slot.as_str())];
        self.numbers("build_info", "Always 1.", [(labels, 1.0)])?;
        let started = board.started.duration_since(UNIX_EPOCH).ok().map(status::seconds);
        self.number("start_time_seconds", "When the daemon started, in Unix time.", started)?;
        self.flag("active", "1 while this instance streams.", status.role == Phase::Active)?;
        self.flag("standby", "1 while another instance is active.", status.role == Phase::Standby)?;
        self.count("postgres_errors_total", "Failed or lost connections to the primary.", board.postgres_errors.get())?;
        self.count("gaps_total", "Times that changes could not be known.", board.gaps.get())?;
        let help = "Waits for a commit that the first snapshot did not show.";
        self.family("fence_wait_seconds", help, MetricType::Histogram, [(Labels::new(), board.fence_waits.clone())])
    }

    fn stream(&mut self, view: &View, status: &Status) -> fmt::Result {
        let (postgres, journal) = (&status.postgres, &status.journal);
        let retained = postgres.retained_wal_bytes.map(|bytes| bytes as f64);
        self.number("retained_wal_bytes", "WAL that the slot keeps on the primary.", retained)?;
        self.count("max_held_wal_bytes", "The max_held_wal setting.", view.config.postgres.max_held_wal)?;
        let help = "1 while synchronous_standby_names matches the daemon.";
        self.flag("counted_as_synchronous", help, postgres.counted_as_synchronous)?;
        self.count("journal_size_bytes", "The journal's size on disk.", journal.bytes)?;
        self.count("journal_max_size_bytes", "The journal's max_size setting.", journal.max_bytes)?;
        let window = view.journal.oldest.and_then(|oldest| oldest.elapsed().ok()).unwrap_or_default();
        self.count("journal_window_seconds", "How far back replay can go.", window.as_secs())?;
        self.flag("journal_up", "0 while the journal cannot be written.", journal.trouble.is_none())?;
        let tables = status.tables.iter().map(|table| (vec![("table", &*table.name)], f64::from(!table.uncovered)));
        self.numbers("table_covered", "0 while the table's changes or old values are not sent.", tables)
    }

    fn region_gauges(&mut self, view: &View, status: &Status) -> fmt::Result {
        let mut gauge = |name, help, value: &dyn Fn(&status::Region) -> Option<f64>| {
            let regions = status.regions.iter();
            self.numbers(name, help, regions.filter_map(|it| Some((vec![("region", &*it.name)], value(it)?))))
        };
        gauge("region_fresh", "1 while /fresh succeeds for the region.", &|it| Some(it.fresh.into()))?;
        gauge("region_lag_seconds", "Age of the oldest WAL whose keys are not deleted.", &|it| it.lag_seconds)?;
        gauge("region_lag_bytes", "WAL whose keys are not deleted.", &|it| it.lag_bytes.map(|bytes| bytes as f64))?;
        let up = |region: &status::Region| Some(view.regions[&region.name].settled().redis.failure().is_none().into());
        gauge("region_up", "0 while Redis fails.", &up)?;
        gauge("region_purge_owed", "1 while a purge is owed.", &|it| Some(it.purge_owed.into()))
    }

    fn region_counters(&mut self, view: &View) -> fmt::Result {
        let regions = || view.regions.iter().map(|(name, board)| (("region", name.as_str()), &board.counters));
        let by_pass = |value: fn(&Counters, usize) -> u64| {
            regions().flat_map(move |(region, counters)| {
                PASSES.map(|(pass, name)| (vec![region, ("pass", name)], value(counters, pass as usize) as f64))
            })
        };
        self.numbers("region_keys_sent_total", "Keys sent for deletion.", by_pass(|it, pass| it.sent[pass].get()))?;
        let help = "Keys that were in the cache when they were sent.";
        self.numbers("region_keys_removed_total", help, by_pass(|it, pass| it.removed[pass].get()))?;
        let errors = regions().flat_map(|(region, it)| {
            [("redis", &it.redis_errors), ("replica", &it.replica_errors)]
                .map(|(source, errors)| (vec![region, ("source", source)], errors.get() as f64))
        });
        self.numbers("region_errors_total", "Failed attempts on Redis or on a PostgreSQL replica.", errors)?;
        let each = |value: fn(&Counters) -> u64| regions().map(move |(region, it)| (vec![region], value(it) as f64));
        self.numbers("region_purges_total", "Purges finished.", each(|it| it.purges.get()))?;
        self.numbers("region_keys_purged_total", "Keys removed by purges.", each(|it| it.purged_keys.get()))?;
        self.numbers("region_rollbacks_total", "Times that Redis went back in time.", each(|it| it.rollbacks.get()))?;
        let delays = regions().map(|(region, it)| (vec![region], it.delay.clone()));
        self.family("region_delete_delay_seconds", "Time from commit to delete.", MetricType::Histogram, delays)
    }

    fn flag(&mut self, name: &str, help: &str, value: bool) -> fmt::Result {
        self.count(name, help, value.into())
    }

    fn count(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.number(name, help, Some(value as f64))
    }

    fn number(&mut self, name: &str, help: &str, value: Option<f64>) -> fmt::Result {
        self.numbers(name, help, value.map(|value| (Labels::new(), value)))
    }

    /// A counter is named in full, as the Prometheus format has it; the library would add `_total` to samples only.
    fn numbers<'l>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels<'l>, f64)>,
    ) -> fmt::Result {
        let kind = if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge };
        self.family(name, help, kind, series.into_iter().map(|(labels, value)| (labels, ConstGauge::new(value))))
    }

    fn family<'l>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        series: impl IntoIterator<Item = (Labels<'l>, impl EncodeMetric)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        series.into_iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
    }
}
