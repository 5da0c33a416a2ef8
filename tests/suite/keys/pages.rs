//! Runs what the documentation shows.

use std::fs;
use std::path::Path;

use pgsqueal::config::Config;
use toml::{Table, Value};

use super::{check_deletes, start_without_sweep};
use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub fn read(path: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// The table under this header: for each row, for each cell, its code spans.
pub fn rows<'a>(page: &'a str, header: &str) -> Vec<Vec<Vec<&'a str>>> {
    let lines = page.lines().skip_while(|line| *line != header).skip(2).take_while(|line| line.starts_with('|'));
    lines.map(|line| line.split(" | ").map(|cell| cell.split('`').skip(1).step_by(2).collect()).collect()).collect()
}

/// Gives an excerpt the required settings that it leaves out, and its variables a value.
fn completed(excerpt: &str) -> String {
    let fallback = |name: &str| if name.contains("REDIS") { "redis://cache" } else { "postgres://app@db/app" };
    let mut pieces = excerpt.split("${");
    let mut text = pieces.next().unwrap().to_owned();
    for (name, rest) in pieces.map(|piece| piece.split_once('}').unwrap()) {
        text += if name.contains("URL") { fallback(name) } else { "x" };
        text += rest;
    }
    let mut file: Table = text.parse().unwrap_or_else(|error| panic!("{excerpt}\n{error}"));
    let required = format!("region = [{{ name = 'us', url = 'redis://cache' }}]\npostgres = {{}}\n{ITEM_RULE}");
    for (key, value) in required.parse::<Table>().unwrap() {
        file.entry(key).or_insert(value);
    }
    file["postgres"].as_table_mut().unwrap().entry("url").or_insert(fallback("").into());
    file.to_string()
}

#[test]
fn the_example_file_and_every_toml_block_of_the_docs_are_valid() {
    let example = read("config.toml.example");
    let is_setting = |line: &&str| line.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '));
    let uncommented = example.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    let uncommented = uncommented.collect::<Vec<_>>().join("\n");
    let [plain, full] = [&example, &uncommented].map(|text| Config::parse(text, "config.toml".as_ref()).unwrap());
    assert_eq!(plain.table("operational_records").unwrap().rules[0].text(), "record:{id}");
    assert_eq!((plain.regions.len(), full.outbox.prefixes.len()), (2, 1));
    assert_eq!((plain.delivery, plain.journal, plain.http), (full.delivery, full.journal, full.http));

    let docs = fs::read_dir(Path::new(ROOT).join("docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let pages = docs.map(|name| format!("docs/{}", name.display())).filter(|path| path.ends_with(".md"));
    let mut checked = 0;
    for path in pages.chain(["README.md".into()]) {
        // The readers' pages also show a Cargo.toml.
        for block in blocks(&read(&path), "toml").into_iter().filter(|block| !block.contains("pgsqueal = ")) {
            Config::parse(&completed(block), path.as_ref()).unwrap_or_else(|failure| panic!("{block}\n{failure}"));
            checked += 1;
        }
    }
    assert!(checked > 15, "only {checked} blocks were found");
}

#[test]
fn every_recipe_deletes_what_its_page_says() {
    let (pg, regions) = (Postgres::start_with(&["max_replication_slots = 20"]), [Redis::start()]);
    let page = read("docs/recipes.md");
    let recipes: Vec<_> =
        page.split("\n## ").skip(1).filter(|section| !section.starts_with("What not to do")).collect();
    assert!(recipes.len() >= 12);
    for (number, recipe) in recipes.into_iter().enumerate() {
        let title = recipe.lines().next().unwrap();
        let (&[schema], &[toml]) = (&blocks(recipe, "sql")[..], &blocks(recipe, "toml")[..]) else { panic!("{title}") };
        let database = format!("recipe_{number}");
        pg.sql(&format!("CREATE DATABASE {database}"));
        let mut client = pg.connect_to(&database).unwrap();
        client.batch_execute(schema).unwrap();

        let app = App::new(&format!("{}?dbname={database}", pg.url()), &[regions[0].url()], toml);
        app.edit(|config| config["region"][0]["url"] = Value::from(regions[0].url()));
        app.configure(&format!("postgres.slot = '{database}'"));
        regions[0].call::<()>(&["FLUSHALL"]);
        let _daemon = start_without_sweep(&app);
        let examples = rows(recipe, "| Statement | Deletes | Keeps |");
        assert!(!examples.is_empty(), "{title}");
        for row in examples {
            let (sql, stale, kept) = (row[0][0], &row[1], &row[2]);
            assert!(!stale.is_empty() && !kept.is_empty(), "{title}: {sql}");
            check_deletes(
                &app,
                &regions,
                || client.batch_execute(sql).unwrap(),
                &format!("{title}: {sql}"),
                stale,
                kept,
            );
        }
    }
}
