//! What the rest of the daemon relies on, and no command shows.

use std::time::Duration;

use pgsqueal::postgres::connect::Address;
use tokio::runtime::Runtime;

use crate::support::{Postgres, until};

#[test]
fn our_settings_win_over_the_role_and_the_address() {
    let pg = Postgres::start_18(&[]);
    pg.sql("ALTER ROLE postgres SET transaction_timeout = '1h'; ALTER ROLE postgres SET search_path = public");
    let options = "-c lock_timeout=1h -c TimeZone=Asia/Tokyo -c work_mem=7MB";
    let address = format!("{}?options={}", pg.url(), options.replace('=', "%3D"));
    let show = "SELECT concat_ws('|', current_setting('transaction_timeout'), current_setting('search_path'),
        current_setting('lock_timeout'), current_setting('work_mem'), current_setting('TimeZone'),
        current_setting('DateStyle'))";
    Runtime::new().unwrap().block_on(async {
        let sql = Address::parse(&address, None).unwrap().primary().await.unwrap();
        let settings: String = sql.query_one(show, &[]).await.unwrap().get(0);
        assert_eq!(settings, "0|pg_catalog|0|7MB|Asia/Tokyo|ISO, MDY");
        let ours = [("replication", "database"), ("TimeZone", "UTC"), ("DateStyle", "ISO, YMD")];
        let rows = sql.server().wire(&ours).await.unwrap().query(show).await.unwrap();
        assert_eq!(rows, [[Some("0|pg_catalog|0|7MB|UTC|ISO, YMD".to_owned())]]);
    });
}

#[test]
fn a_dropped_connection_closes_with_its_query_in_flight() {
    let pg = Postgres::start_with(&["client_connection_check_interval = 20ms"]);
    let runtime = Runtime::new().unwrap();
    let sql = runtime.block_on(Address::parse(&pg.url(), None).unwrap().primary()).unwrap();
    let endless =
        async { tokio::time::timeout(Duration::from_millis(10), sql.batch_execute("SELECT pg_sleep(600)")).await };
    assert!(runtime.block_on(endless).is_err());
    let sleepers = || pg.one("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
    until("the query runs", || sleepers() == "1");
    drop(sql);
    until("the server has noticed", || sleepers() == "0");
}
