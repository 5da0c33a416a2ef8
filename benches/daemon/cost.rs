//! What the daemon costs its host and the primary.

use std::thread::sleep;
use std::time::Duration;

use crate::rig::{Figures, Rig, cpu_seconds, mebibytes, seconds};
use crate::support::process::Process;

pub fn idle() -> Figures {
    const SPAN: Duration = Duration::from_secs(20);
    let rig = Rig::new(1, 32);
    rig.app.setup();
    let mut daemon = None;
    let start = seconds(|| daemon = Some(rig.app.start()));
    let daemon = daemon.unwrap();
    let before = cpu_seconds(&daemon);
    sleep(SPAN);
    let share = (cpu_seconds(&daemon) - before) / SPAN.as_secs_f64();
    let resident = mebibytes(&daemon, "VmRSS");

    let twin = rig.app.twin();
    let _standby = twin.start();
    rig.redis.seed(&["record:1"]);
    let takeover = seconds(|| {
        daemon.kill();
        rig.pg.sql("UPDATE operational_records SET content = 'new'");
        rig.redis.until_gone(&["record:1"]);
    });
    vec![("start_s", start), ("cpu_percent", share * 100.0), ("resident_mib", resident), ("takeover_s", takeover)]
}

/// Four clients update random rows as fast as they can. All the programs share the machine's cores.
pub fn on_the_primary() -> Figures {
    let pgbench = |rig: &Rig| -> f64 {
        let script = "\\set id random(1, 100000)\nUPDATE operational_records SET updated_at = now() WHERE id = :id;\n";
        let mut command = rig.app.command(rig.pg.program("pgbench"));
        command.args([
            "-n",
            "-M",
            "prepared",
            "-c",
            "4",
            "-T",
            "8",
            "-f",
            &rig.app.write("update.sql", script),
            &rig.pg.url(),
        ]);
        let report = Process::run(&mut command).ok();
        report.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    let rig = || Rig::new(100_000, 32);
    let alone = pgbench(&rig());
    let reading = {
        let rig = rig();
        let options = "-o proto_version=1 -o publication_names=$PUBLICATION";
        let program = rig.pg.program("pg_recvlogical");
        let _reader = rig
            .start_peer(&format!("{} -d $PGDATABASE -S $SLOT --start {options} -F 0 -f /dev/null", program.display()));
        pgbench(&rig)
    };
    let rig = rig();
    rig.app.setup();
    let _daemon = rig.app.start();
    vec![("tps_alone", alone), ("tps_with_pg_recvlogical", reading), ("tps_with_pgsqueal", pgbench(&rig))]
}
