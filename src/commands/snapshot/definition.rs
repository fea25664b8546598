//! What a snapshot reads, and what of its definition gives its history a meaning.

use std::collections::HashSet;

use arrow::datatypes::Schema;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_128;

use crate::context::Context;
use crate::model::{
    Dialect, ErrorKind, Input, Location, OverwriteCols, Query, Relation, Result, Rules, Snapshot, Source, same_name,
};
use crate::project::Project;
use crate::table::Table;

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

/// A query and the models that it reads, each once and before those that it reads itself.
pub fn queries(query: &Query) -> Vec<&Query> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    let mut pending = vec![query];
    while let Some(query) = pending.pop() {
        if seen.insert(std::ptr::from_ref(query)) {
            found.push(query);
            pending.extend(query.relations.values().rev().filter_map(|relation| match relation {
                Relation::Model(model) => Some(&**model),
                _ => None,
            }));
        }
    }
    found
}

/// A project's snapshot. Unless the project names a dialect, one whose table exists keeps the table's.
pub fn define(project: &Project, name: &str, ctx: &Context) -> Result<Snapshot> {
    let location = project.has_default_dialect().then(|| project.table_of(name)).transpose()?.flatten();
    let stored = match location.map(|location| Table::open(&ctx.stores.place(&location)?)) {
        Some(Ok(Some(table))) => Some(table.contents.state.rules.sql.dialect),
        Some(Err(error)) if error.kind == ErrorKind::Storage => return Err(error),
        // Running the snapshot tells what is wrong with its table.
        _ => None,
    };
    let kept = stored.filter(|dialect| *dialect != Dialect::Common).unwrap_or(project.sql_settings().dialect);
    project.in_dialect(kept)?.snapshot(name)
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
        Input::Query(query) => {
            let with_functions = |query: &Query| {
                let functions = query.settings.used_by([query.sql.as_str()]).functions;
                let definitions =
                    functions.into_values().flat_map(|function| [function.arguments.join(","), function.expression]);
                std::iter::once(query.sql.clone()).chain(definitions)
            };
            queries(query).into_iter().flat_map(with_functions).collect()
        }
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
    let overwritten =
        if let Some(OverwriteCols::Listed(names)) = &mut rules.overwrite_cols { Some(names) } else { None };
    let lists = lists.chain(&mut rules.check_cols).chain(overwritten);
    for entry in lists.flatten().chain(&mut rules.updated_at).chain(&mut rules.first_valid_from) {
        let mut spellings = source.columns.iter().map(|column| std::iter::once(&column.name).chain(&column.aliases));
        let names = spellings.find(|names| stored(entry).is_none() && names.clone().any(|name| same_name(name, entry)));
        if let Some(name) = names.into_iter().flatten().find_map(stored) {
            entry.clone_from(name);
        }
    }
    rules
}
