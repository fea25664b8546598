//! What a snapshot reads, and what of its definition gives its history a meaning.

use arrow::datatypes::Schema;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_128;

use crate::model::{Input, Location, Query, Relation, Rules, Snapshot, Source, same_name};

pub fn digest(value: &impl serde::Serialize) -> String {
    format!("{:032x}", xxh3_128(&serde_json::to_vec(value).unwrap_or_default()))
}

/// The sources and the snapshots' tables that an input reads, each once.
pub fn leaves(input: &Input) -> (Vec<&Source>, Vec<&Location>) {
    let mut sources = Vec::new();
    let mut tables = Vec::new();
    match input {
        Input::Source(source) => sources.push(source.as_ref()),
        Input::Query(query) => {
            for relation in queries(query).into_iter().flat_map(|query| query.relations.values()) {
                match relation {
                    Relation::Source(source) if !sources.contains(&source.as_ref()) => sources.push(source),
                    Relation::Snapshot(table) if !tables.contains(&table) => tables.push(table),
                    _ => {}
                }
            }
        }
    }
    (sources, tables)
}

pub fn queries(query: &Query) -> Vec<&Query> {
    let models = query
        .relations
        .values()
        .filter_map(|relation| if let Relation::Model(model) = relation { Some(model) } else { None });
    std::iter::once(query).chain(models.flat_map(queries)).collect()
}

/// The zone of the snapshot's zoneless times, where its sources agree on one.
pub fn timezone(snapshot: &Snapshot) -> Option<chrono_tz::Tz> {
    leaves(&snapshot.input).0.iter().map(|source| source.options.timezone).all_equal_value().ok().flatten()
}

/// A hash of whatever decides how an extract becomes history. Where the extracts are, and which of them count, does not.
pub fn definition(snapshot: &Snapshot) -> String {
    let reading = leaves(&snapshot.input).0.into_iter().map(|source| {
        let options = crate::model::ReadOptions {
            ready_marker: None,
            manifest: None,
            skip: Vec::new(),
            settle: None,
            ..source.options.clone()
        };
        (options, source.columns.iter().filter(|c| c.data_type.is_some() || !c.aliases.is_empty()).collect_vec())
    });
    let sql = match &snapshot.input {
        Input::Source(_) => Vec::new(),
        Input::Query(query) => queries(query).into_iter().map(|query| &query.sql).collect(),
    };
    digest(&(&snapshot.rules, reading.collect_vec(), sql, snapshot.deletion_vectors, &snapshot.table_properties))
}

/// The snapshot's rules, with each renamed column under the name by which the table knows it.
pub fn rules_for(snapshot: &Snapshot, table: &Schema) -> Rules {
    let mut rules = snapshot.rules.clone();
    let Input::Source(source) = &snapshot.input else { return rules };
    let stored = |name: &String| table.fields().iter().map(|field| field.name()).find(|stored| same_name(stored, name));
    let lists = [&mut rules.unique_key, &mut rules.check_exclude_cols, &mut rules.delete_scope, &mut rules.sequence_by]
        .into_iter();
    for entry in lists.chain(&mut rules.check_cols).flatten().chain(&mut rules.updated_at) {
        let mut spellings = source.columns.iter().map(|column| std::iter::once(&column.name).chain(&column.aliases));
        let names = spellings.find(|names| stored(entry).is_none() && names.clone().any(|name| same_name(name, entry)));
        if let Some(name) = names.into_iter().flatten().find_map(stored) {
            entry.clone_from(name);
        }
    }
    rules
}
