//! How fast a backlog drains.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::rig::{Contender, Figures, PGSQUEAL, RULE, Rig, cpu_seconds, mebibytes, seconds, until_drained};
use crate::servers::Servers;
use crate::support::certificates::Authority;
use crate::support::process::Port;
use crate::support::{Proxy, Redis, until};

#[derive(Clone, Copy)]
pub struct Shape {
    pub rows: u64,
    pub per_commit: u64,
    pub width: u64,
}

impl Shape {
    fn rig(self) -> Rig {
        Rig::new(self.rows, self.width)
    }

    fn update(self, rig: &Rig) {
        let range = format!("(i - 1) * {0} + 1 AND i * {0}", self.per_commit);
        rig.repeat(
            self.rows / self.per_commit,
            &format!("UPDATE operational_records SET updated_at = now() WHERE id BETWEEN {range}"),
        );
    }
}

/// Freezes the program and its walsender while `write` runs, and times from the thaw until the last key is gone.
fn drain(rig: &Rig, contender: &Contender, caches: &[&Redis], rows: u64, write: impl FnOnce()) -> Figures {
    let program = rig.start(contender);
    // A node of a cluster refuses the keys of the others.
    let fill = "for n = tonumber(ARGV[1]), tonumber(ARGV[2]) do redis.pcall('SET', 'record:' .. n, 'cached') end";
    for (cache, first) in caches.iter().flat_map(|cache| (1..=rows).step_by(100_000).map(move |first| (cache, first))) {
        cache.call::<()>(&["EVAL", fill, "0", &first.to_string(), &rows.min(first + 99_999).to_string()]);
    }
    let walsender = Pid::from_raw(rig.walsender().unwrap());
    let signal = |signal| {
        program.signal(signal);
        kill(walsender, signal).unwrap();
    };
    signal(Signal::SIGSTOP);
    write();
    rig.pg.sql("CHECKPOINT");
    let cpu_before = cpu_seconds(&program);
    let took = seconds(|| {
        signal(Signal::SIGCONT);
        until_drained(caches);
    });
    // Sweeps and the journal count too.
    std::thread::sleep(Duration::from_secs(2));
    let cpu = (cpu_seconds(&program) - cpu_before) * 1e6;
    vec![
        ("rows_per_s", rows as f64 / took),
        ("cpu_us_per_row", cpu / rows as f64),
        ("peak_mib", mebibytes(&program, "VmHWM")),
    ]
}

fn updates(rig: &Rig, caches: &[&Redis], shape: Shape) -> Figures {
    drain(rig, &PGSQUEAL, caches, shape.rows, || shape.update(rig))
}

pub fn plain(contender: &Contender, shape: Shape, configuration: &str) -> Figures {
    let rig = shape.rig();
    rig.app.configure(configuration);
    drain(&rig, contender, &[&rig.redis], shape.rows, || shape.update(&rig))
}

pub fn streamed(shape: Shape) -> Figures {
    let rig = shape.rig();
    rig.pg.sql("CREATE ROLE plain LOGIN REPLICATION");
    rig.app.set_postgres(&rig.pg.url_as("plain"));
    rig.app.env("PGSQUEAL_OWNER", &rig.pg.url());
    updates(&rig, &[&rig.redis], shape)
}

pub fn eight_regions(shape: Shape) -> Figures {
    let (rig, more) = (shape.rig(), [(); 7].map(|()| Redis::start()));
    for (redis, name) in more.iter().zip('b'..) {
        rig.app.configure_region(&name.to_string(), &format!("url = '{}'", redis.url()));
    }
    updates(&rig, &more.iter().chain([&rig.redis]).collect::<Vec<_>>(), shape)
}

pub fn far(shape: Shape) -> Figures {
    let rig = shape.rig();
    let link = Proxy::to(&rig.redis.port);
    link.delay(Duration::from_millis(25));
    rig.app.configure_region("a", &format!("url = '{}'", link.redis_url()));
    updates(&rig, &[&rig.redis], shape)
}

pub fn cluster(shape: Shape) -> Figures {
    let (rig, cluster) = (shape.rig(), Servers::cluster(0));
    cluster.nodes.iter().for_each(|node| node.call(&["ACL", "SETUSER", "pgsqueal", "~record:*"]));
    rig.app.configure_region("a", &cluster.toml());
    updates(&rig, &cluster.primaries(), shape)
}

pub fn tls(shape: Shape) -> Figures {
    let (rig, authority, port) = (shape.rig(), Authority::new("bench"), Port::reserve());
    let server = authority.issue("server", &["127.0.0.1"]);
    let redis = Redis::launch(
        &format!(
            "save ''\ntls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-auth-clients no",
            server.cert, server.key
        ),
        &[],
    );
    rig.app.configure_region("a", &format!("url = 'rediss://127.0.0.1:{port}'\ntls.ca = '{}'", authority.ca));
    for (name, path) in [("data/server.crt", &server.cert), ("data/server.key", &server.key)] {
        rig.pg.write(name, &std::fs::read_to_string(path).unwrap());
    }
    rig.pg.set("ssl", "on");
    until("PostgreSQL offers TLS", || rig.pg.one("SHOW ssl") == "on");
    rig.app.set_postgres(&format!("{}?sslmode=verify-full&sslrootcert={}", rig.pg.url(), authority.ca));
    updates(&rig, &[&redis], shape)
}

pub fn many_tables(shape: Shape) -> Figures {
    let rig = shape.rig();
    let size = shape.rows / 2000;
    rig.pg.sql(
        "ALTER TABLE operational_records RENAME TO whole;
         CREATE TABLE operational_records (LIKE whole INCLUDING ALL) PARTITION BY RANGE (id)",
    );
    rig.repeat(
        2000,
        &format!(
            "EXECUTE format('CREATE TABLE part_%s PARTITION OF operational_records FOR VALUES FROM (%s) TO (%s)',
                        i, (i - 1) * {size} + 1, CASE i WHEN 2000 THEN 'MAXVALUE' ELSE (i * {size} + 1)::text END)"
        ),
    );
    rig.pg.sql("INSERT INTO operational_records SELECT * FROM whole");
    rig.repeat(500, "EXECUTE format('CREATE TABLE table_%s (LIKE whole INCLUDING ALL)', i)");
    let rules = (1..=500).map(|n| format!("[[table]]\nname = 'table_{n}'\nkeys = ['t{n}:{{id}}']\n"));
    rig.app.configure(&rules.chain([RULE.to_owned()]).collect::<String>());
    rig.pg.sql("ANALYZE; ALTER DATABASE postgres SET plan_cache_mode = force_custom_plan");
    let mut figures = drain(&rig, &PGSQUEAL, &[&rig.redis], shape.rows, || {
        let update = "EXECUTE format('UPDATE part_%s SET updated_at = now() WHERE id = %s'";
        rig.repeat(shape.rows, &format!("{update}, least((i - 1) / {size} + 1, 2000), i)"));
    });
    figures.push(("start_s", seconds(|| drop(rig.app.start()))));
    figures
}

pub fn ten_keys(shape: Shape) -> Figures {
    let rig = shape.rig();
    rig.pg.sql("ALTER TABLE operational_records REPLICA IDENTITY FULL");
    rig.app.configure(
        "[[table]]\nname = 'operational_records'
         keys = ['copy:{id}:{0..3}', 'm:{content|lower|md5}', 's:{content|sha1}', 'u:{content|upper}', 't:{content|trim}',
                 'e:{content|urlencode}', 'record:{id}']",
    );
    updates(&rig, &[&rig.redis], shape)
}

pub fn hot_row(shape: Shape) -> Figures {
    let rig = Rig::new(1, shape.width);
    let mut figures = drain(&rig, &PGSQUEAL, &[&rig.redis], 2, || {
        rig.repeat(shape.rows, "UPDATE operational_records SET updated_at = now() WHERE id = 1");
        rig.pg.sql("INSERT INTO operational_records (id, content) VALUES (2, 'its key goes last')");
    });
    figures[0].1 *= shape.rows as f64 / 2.0;
    figures[1].1 /= shape.rows as f64 / 2.0;
    figures
}
