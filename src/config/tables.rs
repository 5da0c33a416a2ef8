//! `[[table]]` and its rules.

use toml::de::DeValue;

use super::node::{Node, Section};
use super::{Region, Table, TableName, keys, regions, spelling};
use crate::failure::Result;
use crate::marker;
use crate::rules::{Condition, Events, Pattern, Rule, Wanted};

pub fn read(file: &Section, regions: &[Region]) -> Result<Vec<Table>> {
    let Some(list) = file.get("table") else {
        return Err(file
            .source
            .lack("there is no [[table]]")
            .fix("[[table]]\nname = \"users\"\nkeys = [\"user:{id}\"]"));
    };
    let mut tables = Vec::<Table>::new();
    list.some(|node| {
        let section = node.section(keys::TABLE)?;
        let name_node = section.required("name")?;
        let name = name(name_node)?;
        let rules = section.required("keys")?.some(|node| rule(node, regions))?;
        match tables.iter_mut().find(|table| table.name == name) {
            Some(table) => table.rules.extend(rules),
            None => tables.push(Table { name, rules, span: name_node.span() }),
        }
        Ok(())
    })?;
    Ok(tables)
}

fn name(node: Node) -> Result<TableName> {
    let name: TableName = node.text()?.parse().map_err(|failure| node.blame(failure))?;
    match name.schema.as_str() {
        "pgsqueal" => Err(node.mistake("the schema pgsqueal holds the daemon's own state, and cannot have rules")),
        _ => Ok(name),
    }
}

fn rule(node: Node, regions: &[Region]) -> Result<Rule> {
    let rule = match node.value() {
        DeValue::String(_) => template(node)?,
        DeValue::Table(_) => with_options(&node.section(keys::RULE)?, regions)?,
        _ => {
            return Err(node.must_be(r#"a list of templates, such as ["user:{id}", { key = "staff", on = "insert" }]"#));
        }
    };
    let mut prefixes =
        regions.iter().filter(|region| rule.applies_to(&region.name)).flat_map(|region| &region.prefixes);
    let among_markers = |prefix: &String| {
        marker::PREFIX.starts_with(prefix)
            && Pattern::of_rule(&rule, prefix, &|_| Vec::new()).head().starts_with(marker::PREFIX.as_bytes())
    };
    if prefixes.any(among_markers) { Err(node.mistake(regions::reserved("this template"))) } else { Ok(rule) }
}

fn template(node: Node) -> Result<Rule> {
    let text = node.text()?;
    let mut rule = Rule::new(text).map_err(|error| {
        let failure = node.mistake_within(&error.span, &error.cause);
        match error.valid {
            [] => failure,
            valid => failure.fix(spelling::advice(&text[error.span], valid.iter().copied())),
        }
    })?;
    if text.trim() != text {
        return Err(node
            .mistake("this template starts or ends with white space, which would be part of each key")
            .fix("remove it; if your keys do have it, write {' '}"));
    }
    rule.span = node.span();
    rule.column_spans.iter_mut().for_each(|(_, span)| *span = node.span_of(span));
    Ok(rule)
}

fn with_options(section: &Section, regions: &[Region]) -> Result<Rule> {
    let mut rule = template(section.required("key")?)?;
    if let Some(node) = section.get("on") {
        let kinds = ["insert", "update", "delete"];
        let on = node.some(|node| match node.text()? {
            "truncate" => Err(node.mistake("TRUNCATE always purges a table's keys").fix("leave it out of `on`")),
            _ => node.one_of("kind of change", &kinds.map(|kind| (kind, kind))),
        })?;
        let [insert, update, delete] = kinds.map(|kind| on.contains(&kind));
        rule.on = Events { insert, update, delete };
    }
    if let Some(node) = section.get("changed") {
        if !rule.on.update {
            return Err(node.mistake("`changed` only concerns updates, which `on` leaves out"));
        }
        let columns = section.list("changed", |node| Ok((node.text()?.to_owned(), node.span())))?;
        rule.changed = Some(columns.iter().map(|(column, _)| column.clone()).collect());
        rule.column_spans.extend(columns);
    }
    if let Some(node) = section.get("when") {
        for (span, column) in node.entries(r#"a table of columns and values, such as { role = "admin" }"#)? {
            rule.column_spans.push((column.key.to_owned(), span));
            rule.when.push(Condition { column: column.key.to_owned(), any_of: column.some(wanted)? });
        }
    }
    let names: Vec<_> = regions.iter().map(|region| (region.name.as_str(), &region.name)).collect();
    rule.regions = section.optional("regions", |list| list.some(|node| node.one_of("region", &names).cloned()))?;
    Ok(rule)
}

fn wanted(node: Node) -> Result<Wanted> {
    let wrong = || node.must_be("a value, a list of values, or { null = true }");
    Ok(Wanted::Value(match node.value() {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(_) => node.integer().ok_or_else(wrong)?.to_string(),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(date) if date.time.is_none() => date.to_string(),
        DeValue::Datetime(_) => {
            return Err(node.must_be(r#"a string, as PostgreSQL prints it in UTC: "2024-12-31 23:59:00+00""#));
        }
        DeValue::Table(_) => {
            let is_null = node.section(keys::NULL_TEST)?.required("null")?.flag()?;
            return Ok(if is_null { Wanted::Null } else { Wanted::NotNull });
        }
        DeValue::Array(_) => return Err(wrong()),
    }))
}
