//! Resolving where a node's extracts are and how they are read, through every level that it inherits from.

use std::collections::BTreeMap;

use super::node::Body;
use super::nodes::name_of;
use super::yaml::Yaml;
use super::yaml_validation::suggest;
use super::{Kind, Node, Project, files};
use crate::model::{ColumnSpec, Dialect, FileFormat, Location, ReadOptions, Result, Source, same_name};

impl Project {
    /// The files of a source table or a seed, or of a snapshot whose `relation` is a location.
    pub fn source(&self, node: &Node) -> Result<Source> {
        let config = &self.sound(node)?.config;
        if let (Kind::Seed, Body::Files(path)) = (node.kind, &node.body) {
            return Ok(seed(path, config, self.jinja.sql.dialect != Dialect::Datafusion));
        }
        let parent = if let Body::Table(source) = &node.body { Some(source) } else { None };
        let mut external = Yaml::empty(node.at.clone());
        let mut storage_options = BTreeMap::new();
        for level in [Some(&self.settings), parent, Some(&node.entry)].into_iter().flatten() {
            level.get("external").inspect(|own| external.overlay(own));
            // One account's token must never be mixed with another's keys, so these are replaced as a whole.
            for holder in [Some(level), level.get("external")].into_iter().flatten() {
                if holder.entry("storage_options").is_some() {
                    storage_options = holder.pairs("storage_options");
                }
            }
        }
        let url = match &node.body {
            Body::Files(url) => url.clone(),
            _ => self.location_of_table(node, &external)?,
        };
        let mut columns = Vec::new();
        add_columns(&mut columns, node.entry.list("columns"));
        Ok(Source {
            location: Location { url, storage_options },
            options: read_options(&external)?,
            columns,
            is_dbt_seed: false,
        })
    }

    fn location_of_table(&self, node: &Node, external: &Yaml) -> Result<String> {
        let Some(written) = external.text("location").filter(|text| !text.trim().is_empty()) else {
            return Err(node.at.error(format!("{node} has no location")).hint(
                "set `external: {location: ...}` on the table, or with `{table}` in it on its source or the project",
            ));
        };
        let handle = &node.handle;
        let mut location = written.to_owned();
        for (placeholder, value) in [
            ("{source}", Some(&node.fqn[node.fqn.len() - 2])),
            ("{table}", Some(&handle.identifier)),
            ("{schema}", Some(&handle.schema)),
            ("{database}", handle.database.as_ref()),
        ] {
            match value {
                Some(value) => location = location.replace(placeholder, value),
                None if location.contains(placeholder) => {
                    return Err(node
                        .at
                        .error(format!("the location of {node} holds `{placeholder}`, which is not set")));
                }
                None => {}
            }
        }
        Ok(files::resolve(&self.root, &location))
    }
}

fn seed(path: &str, config: &Yaml, is_dbt_seed: bool) -> Source {
    let typed = |(name, data_type)| ColumnSpec { name, data_type: Some(data_type), ..ColumnSpec::default() };
    let file_format = Some(FileFormat::Csv);
    let delimiter = config.string("delimiter");
    let null_values = is_dbt_seed.then(|| ["", "null", "NULL", "Null"].map(str::to_owned).into());
    Source {
        is_dbt_seed,
        location: Location::new(path),
        options: ReadOptions { file_format, delimiter, null_values, ..ReadOptions::default() },
        columns: config.pairs("column_types").into_iter().map(typed).collect(),
    }
}

/// A later entry for the same column adds to the earlier one.
pub(super) fn add_columns<'a>(columns: &mut Vec<ColumnSpec>, entries: impl IntoIterator<Item = &'a Yaml>) {
    for entry in entries {
        let name = name_of(entry);
        let data_type = entry.string("data_type");
        let aliases = entry.strings("aliases");
        let mask = entry.choice("mask");
        match columns.iter_mut().find(|column| same_name(&column.name, name)) {
            Some(column) => {
                column.data_type = data_type.or(column.data_type.take());
                column.aliases.extend(aliases);
                column.mask = mask.or(column.mask);
            }
            None => columns.push(ColumnSpec { name: name.to_owned(), data_type, aliases, mask }),
        }
    }
}

fn read_options(external: &Yaml) -> Result<ReadOptions> {
    let timezone = external.text("timezone").map(|name| {
        let zones = || chrono_tz::TZ_VARIANTS.iter();
        zones().find(|zone| same_name(zone.name(), name)).copied().ok_or_else(|| {
            let error = external.at_key("timezone").error(format!("`{name}` is not a time zone"));
            suggest(error, name, zones().map(|zone| zone.name()), "use an IANA name, such as `Europe/Paris`")
        })
    });
    let decimal_separator = external.text("decimal_separator").map(|text| match text {
        "." => Ok('.'),
        "," => Ok(','),
        _ => Err(external.at_key("decimal_separator").error("`decimal_separator` must be `\".\"` or `\",\"`")),
    });
    let settle = external.text("settle").map(|text| {
        humantime::parse_duration(text).map_err(|_| {
            let error = external.at_key("settle").error(format!("`settle` cannot be `{text}`"));
            error.hint("write a duration with its unit, such as `90s`, `15m` or `2h`")
        })
    });
    Ok(ReadOptions {
        file_format: external.choice("file_format"),
        timezone: timezone.transpose()?,
        ready_marker: external.string("ready_marker"),
        manifest: external.string("manifest"),
        settle: settle.transpose()?,
        skip: external.strings("skip"),
        delimiter: external.string("delimiter"),
        quote: external.string("quote"),
        escape: external.string("escape"),
        header: external.flag("header"),
        skip_rows: external.count("skip_rows").map(|count| count as usize),
        ragged_rows: external.choice("ragged_rows").unwrap_or_default(),
        null_values: external.get("null_values").map(|_| external.strings("null_values")),
        encoding: external.string("encoding"),
        date_format: external.string("date_format"),
        timestamp_format: external.string("timestamp_format"),
        decimal_separator: decimal_separator.transpose()?,
        records_path: external.string("records_path"),
        sheet: external.string("sheet"),
    })
}
