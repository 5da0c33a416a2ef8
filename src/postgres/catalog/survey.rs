//! The rows that one look at PostgreSQL's catalogs returns.

use futures_util::TryStreamExt;
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::SimpleQueryMessage;

use super::publication::Publication;
use crate::config::{Config, TableName};
use crate::failure::{Failure, Result};
use crate::postgres::connect::{Sql, timely};

pub type Oid = u32;

/// Small enough that even the shortest survey has several, so that joining them is no rare path.
const PIECE: usize = 8 << 10;

const ENTRIES: &str = "
    schema_entry AS (SELECT oid, pnpubid, pnnspid FROM pg_publication_namespace),
    table_entry AS (SELECT oid, prpubid, prrelid, prqual IS NOT NULL AS filtered, prattrs::int2[] AS numbers
                    FROM pg_publication_rel)";
/// PostgreSQL 14 publishes no schemas, and has no row filters and no column lists.
const ENTRIES_14: &str = "
    schema_entry (oid, pnpubid, pnnspid) AS (SELECT 0::oid, 0::oid, 0::oid WHERE false),
    table_entry AS (SELECT oid, prpubid, prrelid, false AS filtered, NULL::int2[] AS numbers FROM pg_publication_rel)";

#[derive(Deserialize)]
pub struct Survey {
    #[serde(skip)]
    pub major_version: u32,
    pub publication_sql: String,
    /// For each configured table, the relation of that name.
    pub roots: Vec<Option<Oid>>,
    pub relations: Vec<Relation>,
    pub links: Vec<Link>,
    pub columns: Vec<Column>,
    pub indexes: Vec<UniqueIndex>,
    pub types: Vec<Type>,
    pub labels: Vec<Label>,
    pub publications: Vec<Publication>,
}

/// A configured table, or one above or below it. Fields named `sql` hold a name as SQL spells it.
#[derive(Deserialize)]
pub struct Relation {
    pub oid: Oid,
    pub name: String,
    pub sql: String,
    pub schema: Oid,
    pub kind: RelationKind,
    pub unlogged: bool,
    pub identity: Identity,
    pub is_partition: bool,
    pub had_children: bool,
    pub file: Oid,
    pub toast: Oid,
    #[serde(skip)]
    pub parents: Vec<Link>,
    #[serde(skip)]
    pub children: Vec<Oid>,
    /// Empty for a partition, unless it is configured itself.
    #[serde(skip)]
    pub columns: Vec<Column>,
    #[serde(skip)]
    pub indexes: Vec<UniqueIndex>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum RelationKind {
    #[serde(rename = "r")]
    Table,
    #[serde(rename = "p")]
    Partitioned,
    #[serde(rename = "f")]
    Foreign,
    #[serde(rename = "v")]
    View,
    #[serde(rename = "m")]
    MaterializedView,
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Identity {
    #[serde(rename = "d")]
    Default,
    #[serde(rename = "i")]
    Index,
    #[serde(rename = "f")]
    Full,
    #[serde(rename = "n")]
    Nothing,
}

/// Fields named `version` hold a catalog row's xmin, which moves whenever the row is written.
#[derive(Deserialize)]
pub struct Link {
    pub child: Oid,
    pub parent: Oid,
    pub version: u32,
}

#[derive(Deserialize)]
pub struct Column {
    pub relation: Oid,
    pub number: i16,
    pub name: String,
    pub sql: String,
    pub type_oid: Oid,
    pub not_null: bool,
    pub generated: Option<Generated>,
    pub version: u32,
    /// The catalog row of its default or of what generates it.
    pub expression: Option<Oid>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum Generated {
    #[serde(rename = "s")]
    Stored,
    #[serde(rename = "v")]
    Virtual,
}

/// An index that can be a replica identity: unique, valid, not deferrable, not partial, on NOT NULL columns.
#[derive(Deserialize)]
pub struct UniqueIndex {
    pub relation: Oid,
    pub sql: String,
    pub is_primary: bool,
    pub is_identity: bool,
    /// Without its INCLUDE columns.
    pub columns: Vec<String>,
}

#[derive(Deserialize)]
pub struct Type {
    pub oid: Oid,
    pub category: char,
    /// 0 unless it is an array.
    pub element: Oid,
    /// 0 unless it is a domain.
    pub domain_over: Oid,
    /// What a user's type is built on: its element, base, attributes or bounds.
    pub inner: Vec<Oid>,
    /// A hash of a composite type's attributes.
    pub attributes: Option<i64>,
}

/// A label of an enum.
#[derive(Deserialize)]
pub struct Label {
    pub oid: Oid,
    pub type_oid: Oid,
    pub text: String,
    /// Of its bytes, which need not be UTF-8.
    pub hash: i64,
}

impl Survey {
    pub async fn take(sql: &Sql, config: &Config) -> Result<Self> {
        let major_version = ask(sql, "SELECT current_setting('server_version_num')::int / 10000").await?;
        if major_version < 14 {
            return Err(Failure::refused(format!("this is PostgreSQL {major_version}; pgsqueal needs 14 or later")));
        }
        let names = |part: fn(&TableName) -> &str| {
            config.tables.iter().map(|table| escape_literal(part(&table.name))).collect::<Vec<_>>().join(",")
        };
        let query = format!(
            "WITH RECURSIVE
             wanted (schema, name, position) AS
                 (SELECT * FROM unnest(ARRAY[{}]::name[], ARRAY[{}]::name[]) WITH ORDINALITY),
             wanted_publication (name) AS (SELECT {}::name),
             {},\n{}",
            names(|name| &name.schema),
            names(|name| &name.table),
            escape_literal(&config.postgres.publication),
            if major_version == 14 { ENTRIES_14 } else { ENTRIES },
            include_str!("survey.sql"),
        );
        Ok(Self { major_version, ..ask(sql, &query).await? })
    }
}

/// Runs a query whose result is one JSON value.
pub async fn ask<T: DeserializeOwned>(sql: &Sql, query: &str) -> Result<T> {
    ask_after(sql, "", query).await
}

/// Both travel as one message, so they are one transaction even on a shared connection, and SET LOCAL ends with it.
pub async fn ask_after<T: DeserializeOwned>(sql: &Sql, setting: &str, query: &str) -> Result<T> {
    // A name in a SQL_ASCII database can be any bytes, and the server refuses to send those as UTF-8 text.
    // The value comes in pieces, since a connection's buffer keeps the size of its largest row.
    let statements = format!(
        "{setting};
         SELECT encode(substr(bytes, generate_series(1, length(bytes), {PIECE}), {PIECE}), 'hex')
         FROM (SELECT convert_to(coalesce(({query})::text, 'null'),
                                 CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)
               OFFSET 0) whole (bytes)"
    );
    let join = async |mut json: Vec<u8>, message| {
        if let SimpleQueryMessage::Row(row) = message {
            json.extend(row.get(0).and_then(|piece| hex::decode(piece).ok()).unwrap_or_default());
        }
        Ok(json)
    };
    let json = timely(async { sql.simple_query_raw(&statements).await?.try_fold(Vec::new(), join).await }).await?;
    serde_json::from_str(&String::from_utf8_lossy(&json))
        .map_err(|error| Failure::passing(format!("cannot read PostgreSQL's catalogs: {error}")))
}

/// An SQL array of these oids.
pub fn oid_array(oids: impl IntoIterator<Item = Oid>) -> String {
    format!("'{{{}}}'::oid[]", oids.into_iter().map(|oid| oid.to_string()).collect::<Vec<_>>().join(","))
}

impl Relation {
    /// The index whose columns are sent for an old row. There is none under FULL.
    pub fn identity_index(&self) -> Option<&UniqueIndex> {
        self.indexes.iter().find(|index| match self.identity {
            Identity::Default => index.is_primary,
            Identity::Index => index.is_identity,
            Identity::Full | Identity::Nothing => false,
        })
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}
