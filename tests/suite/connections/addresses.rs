use super::{Comparison, commit, stalls, until_deleted};
use crate::support::postgres::{Stop, unprivileged};
use crate::support::process::{Port, Process};
use crate::support::{App, Proxy, fixture, until};

#[test]
fn what_works_in_psql_works_here() {
    let (pg, [_redis], app) = fixture();
    let psql = Comparison { pg: &pg, app: &app };
    let (port, closed, socket) = (&pg.port, Port::reserve(), pg.folder.path().display().to_string());

    psql.connects(&format!("postgresql://postgres@localhost:{port}"));
    psql.connects(&format!("host = 127.0.0.1 port={port} user='postgres' connect_timeout=20 keepalives_idle=30"));
    psql.connects(&format!("postgres://postgres@[::ffff:127.0.0.1]:{port}/postgres?target_session_attrs=read-write"));
    psql.connects(&format!("postgres://postgres@127.0.0.1:{closed},127.0.0.1:{port}/postgres"));
    psql.connects(&format!("host=only..a.label hostaddr=127.0.0.1 port={port} user=postgres"));
    psql.connects(&format!("postgres://postgres@{}:{port}", socket.replace('/', "%2F")));
    psql.connects(&format!("postgres:///postgres?host={socket}&port={port}&user=postgres&sslmode=require"));

    psql.refuses(&format!("host=only..a.label port={port} user=postgres"), "does not resolve");
    psql.refuses(&pg.url_at(&closed), "Connection refused");
    psql.refuses(&format!("{}_typo", pg.url()), r#"database "postgres_typo" does not exist"#);
    psql.refuses(&format!("{}?ssl_mode=require", pg.url()), r#"no connection parameter "ssl_mode""#);
    psql.refuses(&format!("{}?gssencmode=require", pg.url()), "cannot honour the parameter gssencmode");

    // The address wins over a service, and a service over the environment.
    for (name, value) in [("PGHOST", &*socket), ("PGPORT", &port.to_string()), ("PGUSER", "postgres")] {
        app.env(name, value);
    }
    psql.connects("postgres://");
    psql.connects("postgres");
    let services = format!("[other]\nport={closed}\n\n# ours\n[shop]\nport={port}\ndbname=postgres\n");
    app.env("PGSERVICEFILE", &app.write("services", services));
    app.env("PGDATABASE", "absent");
    psql.connects("service=shop");
    psql.refuses("service=other", &format!("{closed}: cannot connect"));
    psql.connects(&format!("service=other port={port} dbname=postgres"));
    psql.refuses("service=unknown", r#"service "unknown""#);
}

#[test]
fn several_hosts_lead_to_the_primary_also_after_a_failover() {
    let (primary, [redis], app) = fixture();
    let standby = primary.standby(&[]);

    app.set_postgres(&standby.url());
    app.run(&["check"]).fails(1, "this is a replica, not the primary");
    stalls(&app.spawn(&["run"]), "this is a replica, not the primary", &primary, &redis, 1);

    app.set_postgres(&format!("postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres", standby.port, primary.port));
    let _daemon = app.start();
    until_deleted(&redis, 1);

    primary.stop(Stop::Fast);
    standby.promote();
    // The slot stayed behind, so this key goes with a purge.
    commit(&standby, &redis, 2);
    until_deleted(&redis, 2);
    until("it streams from the new primary", || standby.one("SELECT state FROM pg_stat_replication") == "streaming");
    commit(&standby, &redis, 3);
    until_deleted(&redis, 3);
}

#[test]
fn a_pooler_is_named_as_the_cause() {
    let (pg, [redis], app) = fixture();
    let route = Proxy::to(&pg.port);
    app.set_postgres(&pg.url_at(&route.port));
    // A pooler either refuses our start-up parameters, or is told to drop them.
    for (id, ignored) in [(1, "extra_float_digits"), (2, "options,replication")] {
        let port = Port::reserve();
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\nignore_startup_parameters = {ignored}\n",
            pg.port
        );
        let file = pg.write("pgbouncer.ini", &settings);
        let pooler = Process::spawn("pgbouncer", &pg.folder, unprivileged("pgbouncer").arg(file));
        pooler.until("it listens", || port.is_open());
        route.retarget(&port);

        assert!(app.run(&["check"]).fails(1, "connection pooler").contains("direct endpoint"));
        let daemon = app.spawn(&["run"]);
        stalls(&daemon, "connection pooler", &pg, &redis, id);
        route.retarget(&pg.port);
        until_deleted(&redis, id);
        daemon.stop();
    }
}

#[test]
fn the_configuration_in_the_compose_file_leads_to_its_services() {
    let compose = include_str!("../../../docker-compose.yml");
    let (_, inline) = compose.split_once("content: |\n").unwrap();
    let app = App::blank();
    app.write("config.toml", inline.split_once("\nvolumes:").unwrap().0);
    let config = pgsqueal::config::Config::load(&app.path("config.toml")).unwrap();
    assert!(config.postgres.address.to_string().starts_with("postgres://postgres@postgres:"));
    for region in &config.regions {
        let service = format!("redis-{}", region.name);
        assert!(region.address.to_string().contains(&service) && compose.contains(&format!("\n  {service}:\n")));
    }
}
