//! `pgsqueal init`: writes a first configuration, with a rule for each table's primary key.

use std::collections::HashMap;
use std::fs::{File, OpenOptions, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use serde::Deserialize;

use super::check::counted;
use crate::cli::{ConfigPath, print};
use crate::config::{Config, TableName, advice};
use crate::failure::{Failure, Result};
use crate::postgres::catalog::{self, Catalog};
use crate::postgres::connect::Address;
use crate::region::{self, Credentials, Topology};
use crate::rules::{literal, placeholder};

const PRIVATE: u32 = 0o600;

const HEADER: &str = "\
# Written by `pgsqueal init`. The keys below are guesses: make them the keys that your application caches.
# Then run `pgsqueal check`, `pgsqueal setup` and `pgsqueal run`.
# ${VARIABLE} is expanded in addresses, credentials, paths and prefixes.
";

const REGION_OPTIONS: &str = "\
# prefix = \"prod:\"                    # in front of every key
# never_purge = [\"user:*:session\"]    # keys that look like a rule's and are no cache
# postgres_replicas = [\"postgres://replica/app\"]   # the standbys that this region's readers fill from
";

const FOOTER: &str = "\
# [delivery]
# sweep_after = \"1s\"                  # each key is deleted again this much later, to catch a slow reader's fill

# [journal]
# path = \"journal\"                    # a folder; relative paths start at this file
# retention = \"24h\"

# [http]
# listen = \"127.0.0.1:9470\"           # the status page, /metrics and the health checks
";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigPath,
    /// The database, as psql takes it
    #[arg(long, value_name = "URL")]
    postgres: String,
    /// A region's Redis; repeat it for more regions
    #[arg(long, value_name = "URL", required = true)]
    redis: Vec<String>,
    /// Only this table; repeat it for more [default: every table]
    #[arg(long = "table", value_name = "NAME")]
    tables: Vec<String>,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

#[derive(Deserialize)]
struct Candidate {
    schema: String,
    name: String,
    keys: Vec<TableKey>,
    columns: HashMap<i16, String>,
    /// Why its rule is commented out.
    #[serde(skip)]
    objection: Option<String>,
}

#[derive(Deserialize)]
struct TableKey {
    kind: KeyKind,
    parent: Option<String>,
    numbers: Vec<i16>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum KeyKind {
    Primary,
    OtherUnique,
    Foreign,
}

pub async fn run(args: Args) -> Result<()> {
    let path = &args.config.path;
    for url in &args.redis {
        region::Address::new(Topology::Single(url.clone()), Credentials::default(), None)
            .map_err(|failure| failure.about("--redis"))?;
    }
    let address = Address::parse(&args.postgres, None).map_err(|failure| failure.about("--postgres"))?;
    let sql = address.primary().await?;
    let all =
        catalog::ask(&sql, &include_str!("init.sql").replace("$1", &(!args.tables.is_empty()).to_string())).await?;
    let mut tables = choose(all, &args.tables)?;

    // What `setup` would refuse is commented out, so that the file works as it is.
    let draft = Config::parse(&render(&args, &tables)?, path)?;
    let catalog = Catalog::load(&sql, &draft).await?;
    for fault in catalog.faults().iter().filter(|fault| !fault.setup_mends) {
        if let Some(table) = tables.iter_mut().find(|table| table.table_name() == draft.tables[fault.table].name) {
            table.objection = fault.failure.cause.lines().next().map(str::to_owned);
        }
    }
    write(path, &render(&args, &tables)?, args.force)?;

    let left_out = tables.iter().filter(|table| table.objection.is_some()).count();
    print(format_args!("Wrote {}, with rules for {}.", path.display(), counted(tables.len() - left_out, "table")))?;
    if left_out > 0 {
        print(format_args!("It says why it leaves out {}.", counted(left_out, "table")))?;
    }
    print("Edit the keys to match your application's, then run `pgsqueal check`.")
}

fn choose(mut tables: Vec<Candidate>, typed: &[String]) -> Result<Vec<Candidate>> {
    let mut wanted = Vec::new();
    for text in typed {
        let name: TableName = text.parse().map_err(|error| Failure::usage(format!("--table {text}: {error}")))?;
        if !tables.iter().any(|table| table.table_name() == name) {
            let names: Vec<_> = tables.iter().map(|table| table.table_name().to_string()).collect();
            let fix = advice(text, names.iter().map(String::as_str));
            return Err(Failure::usage(format!("table {name} does not exist")).fix(fix));
        }
        wanted.push(name);
    }
    tables.retain(|table| wanted.is_empty() || wanted.contains(&table.table_name()));
    for table in tables.iter_mut().filter(|table| !table.keys.iter().any(|key| key.kind == KeyKind::Primary)) {
        table.objection = Some(format!("{} has no primary key", table.table_name()));
    }
    Ok(tables)
}

fn render(args: &Args, tables: &[Candidate]) -> Result<String> {
    if tables.iter().all(|table| table.objection.is_some()) {
        let reason = tables.iter().find_map(|table| table.objection.as_deref()).unwrap_or("the database has no tables");
        return Err(Failure::refused(format!("no table can have a rule: {reason}"))
            .fix("name the application's database in --postgres; its tables need primary keys"));
    }
    let mut sections = vec![HEADER.to_owned(), format!("[postgres]\nurl = {}\n", address(&args.postgres))];
    for (index, url) in args.redis.iter().enumerate() {
        let name = if args.redis.len() == 1 { "main".to_owned() } else { format!("region-{}", index + 1) };
        let options = if index == 0 { REGION_OPTIONS } else { "" };
        sections.push(format!("[[region]]\nname = {}\nurl = {}\n{options}", quoted(&name), address(url)));
    }
    sections.extend(tables.iter().map(Candidate::section));
    sections.push(FOOTER.to_owned());
    Ok(sections.join("\n"))
}

/// A TOML string on one line, since a line may be commented out.
fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

fn address(url: &str) -> String {
    quoted(&url.replace("${", "$${"))
}

fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

/// Only its owner may read the file, since an address can hold a password.
fn write(path: &Path, text: &str, replace: bool) -> Result<()> {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(true).create_new(!replace).mode(PRIVATE);
    let fill = |mut file: File| {
        file.set_permissions(Permissions::from_mode(PRIVATE)).and_then(|()| file.write_all(text.as_bytes()))
    };
    options.open(path).and_then(fill).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => Failure::usage(format!("{} exists already", path.display()))
            .fix("name another file with --config, or replace it with --force"),
        _ => Failure::refused(format!("cannot write {}: {error}", path.display())),
    })
}

impl Candidate {
    fn table_name(&self) -> TableName {
        TableName { schema: self.schema.clone(), table: self.name.clone() }
    }

    fn template(&self, key: &TableKey) -> String {
        let names = || key.numbers.iter().filter_map(|number| self.columns.get(number));
        let values = names().map(|name| placeholder(name)).collect::<Vec<_>>().join(":");
        let table = literal(&match self.schema.as_str() {
            "public" => self.name.clone(),
            schema => format!("{schema}.{}", self.name),
        });
        match (&key.kind, &key.parent) {
            (KeyKind::Primary, _) => format!("{table}:{values}"),
            (_, Some(parent)) => format!("{}:{values}:{table}", literal(parent)),
            (_, None) => {
                format!("{table}:{}:{values}", names().map(|name| literal(name)).collect::<Vec<_>>().join("_"))
            }
        }
    }

    fn section(&self) -> String {
        let mut lines = vec!["[[table]]".to_owned(), format!("name = {}", quoted(&self.table_name().to_string()))];
        lines.push("keys = [".to_owned());
        lines.extend(self.keys.iter().map(|key| {
            let template = quoted(&self.template(key));
            match key.kind {
                KeyKind::Primary => format!("  {template},"),
                KeyKind::OtherUnique => format!("  # {template},   # if rows are cached by this unique value"),
                KeyKind::Foreign => format!("  # {template},   # if a parent's list of these rows is cached"),
            }
        }));
        lines.push("]".to_owned());
        lines.dedup();
        match &self.objection {
            Some(objection) => std::iter::once(objection).chain(&lines).map(|line| comment(line)).collect(),
            None => lines.join("\n") + "\n",
        }
    }
}
