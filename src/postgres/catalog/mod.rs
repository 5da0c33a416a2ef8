//! What PostgreSQL's catalogs say about the configured tables: which relations hold their rows, whether all their
//! changes are sent, and whether DDL has changed rows without sending anything.
//!
//! A *root* is the relation that a configured name finds. Its *members* are itself and its partitions or inheritance
//! children at any depth, and its *leaves* are the members that hold rows.

mod arrivals;
mod faults;
mod fingerprints;
mod identity;
mod publication;
mod reconcile;
mod stranger;
mod survey;

use std::collections::{BTreeSet, HashMap, HashSet};

pub use faults::{Fault, FaultKind};
pub use fingerprints::Fingerprints;
use publication::Publication;
pub use reconcile::{Plan, Tenure};
pub use stranger::Stranger;
pub use survey::ask;
use survey::{Column, Label, Oid, Relation, RelationKind, Survey, Type};

use crate::config::{Config, TableName};
use crate::failure::Result;
use crate::postgres::connect::Sql;
use crate::rules::{ColumnType, Rule};

/// One consistent look at the configured tables.
pub struct Catalog {
    major_version: u32,
    /// In the configuration's order.
    tables: Vec<Tree>,
    relations: HashMap<Oid, Relation>,
    tables_by_member: HashMap<Oid, Vec<usize>>,
    types: HashMap<Oid, Type>,
    labels: Vec<Label>,
    publications: Vec<Publication>,
    publication_sql: String,
    faults: Vec<Fault>,
}

/// A configured table, and what its rules ask of it.
struct Tree {
    name: TableName,
    root: Option<Oid>,
    /// Parents come before their children.
    members: Vec<Oid>,
    columns: BTreeSet<String>,
    /// Those whose old values are needed.
    old_columns: BTreeSet<String>,
}

impl Catalog {
    pub async fn load(sql: &Sql, config: &Config) -> Result<Self> {
        let survey = Survey::take(sql, config).await?;
        let mut relations: HashMap<_, _> = survey.relations.into_iter().map(|found| (found.oid, found)).collect();
        for link in survey.links {
            relations.entry(link.parent).and_modify(|parent| parent.children.push(link.child));
            relations.entry(link.child).and_modify(|child| child.parents.push(link));
        }
        for column in survey.columns {
            relations.entry(column.relation).and_modify(|relation| relation.columns.push(column));
        }
        for index in survey.indexes {
            relations.entry(index.relation).and_modify(|relation| relation.indexes.push(index));
        }
        let mut catalog = Self {
            major_version: survey.major_version,
            tables: Vec::new(),
            relations,
            tables_by_member: HashMap::new(),
            types: survey.types.into_iter().map(|found| (found.oid, found)).collect(),
            labels: survey.labels,
            publications: survey.publications,
            publication_sql: survey.publication_sql,
            faults: Vec::new(),
        };
        for (index, (table, root)) in config.tables.iter().zip(survey.roots).enumerate() {
            let root = root.filter(|root| catalog.relations.contains_key(root));
            let members = root.map(|root| catalog.descend(root)).unwrap_or_default();
            for member in &members {
                catalog.tables_by_member.entry(*member).or_default().push(index);
            }
            let with_old_values = table.rules.iter().filter(|rule| rule.needs_old_values());
            catalog.tables.push(Tree {
                name: table.name.clone(),
                root,
                members,
                columns: table.rules.iter().flat_map(Rule::columns).map(str::to_owned).collect(),
                old_columns: with_old_values.flat_map(Rule::key_columns).map(str::to_owned).collect(),
            });
        }
        catalog.faults = catalog.find_faults(config);
        Ok(catalog)
    }

    pub fn publication_oid(&self) -> Option<u32> {
        self.publication().map(|publication| publication.oid)
    }

    /// Indexes into `config.tables` of which the relation is the root or a descendant.
    pub fn tables_of(&self, relation: u32) -> &[usize] {
        self.tables_by_member.get(&relation).map_or(&[], Vec::as_slice)
    }

    /// Text if the type is unknown.
    pub fn column_type(&self, type_oid: u32) -> ColumnType {
        match self.types.get(&type_oid) {
            None => ColumnType::TEXT,
            Some(found) if found.domain_over != 0 => self.column_type(found.domain_over),
            Some(found) if found.element != 0 => {
                let element = self.column_type(found.element);
                if element.array { ColumnType::ARRAY_OF_ARRAYS } else { ColumnType { array: true, ..element } }
            }
            Some(found) => ColumnType { base: found.oid, array: false },
        }
    }

    /// Every way in which a table is not fully covered.
    pub fn faults(&self) -> &[Fault] {
        &self.faults
    }

    /// False for a column that does not exist.
    pub fn is_nullable(&self, table: usize, column: &str) -> bool {
        self.root(table).and_then(|root| root.column(column)).is_some_and(|column| !column.not_null)
    }

    /// Whether a value of this type can hold one of those, at any depth. No type can hold itself.
    fn type_holds(&self, type_oid: Oid, those: &HashSet<Oid>) -> bool {
        let mut inner = self.types.get(&type_oid).into_iter().flat_map(|found| &found.inner);
        those.contains(&type_oid) || inner.any(|inner| self.type_holds(*inner, those))
    }

    fn publication(&self) -> Option<&Publication> {
        self.publications.iter().find(|publication| publication.configured)
    }

    fn root(&self, table: usize) -> Option<&Relation> {
        self.tables[table].root.map(|root| &self.relations[&root])
    }

    fn members(&self, table: usize) -> impl Iterator<Item = &Relation> {
        self.tables[table].members.iter().map(|member| &self.relations[member])
    }

    fn leaves(&self, table: usize) -> impl Iterator<Item = &Relation> {
        self.members(table).filter(|member| member.kind == RelationKind::Table)
    }

    /// The configured tables that a relation belongs to.
    fn trees_of(&self, relation: &Relation) -> impl Iterator<Item = &Tree> {
        self.tables_of(relation.oid).iter().map(|table| &self.tables[*table])
    }

    /// A relation and everything under it, each once, though inheritance can reach a child by two paths.
    fn descend(&self, top: Oid) -> Vec<Oid> {
        let mut found = vec![top];
        let mut seen = HashSet::new();
        let mut next = 0;
        while let Some(parent) = found.get(next) {
            found.extend(self.relations[parent].children.iter().filter(|child| seen.insert(**child)));
            next += 1;
        }
        found
    }

    fn leaves_under(&self, top: Oid) -> Vec<Oid> {
        self.descend(top).into_iter().filter(|below| self.relations[below].kind == RelationKind::Table).collect()
    }

    /// A relation, and the partitioned tables above it.
    fn lineage<'a>(&'a self, relation: &'a Relation) -> impl Iterator<Item = &'a Relation> {
        std::iter::successors(Some(relation), |child| {
            child.parents.first().filter(|_| child.is_partition).and_then(|link| self.relations.get(&link.parent))
        })
    }

    fn columns_of<'a>(&'a self, relation: &'a Relation) -> &'a [Column] {
        self.lineage(relation).map(|above| &*above.columns).find(|columns| !columns.is_empty()).unwrap_or_default()
    }
}
