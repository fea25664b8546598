//! Reading a dbt project's YAML files so that a fault in one matters only to the nodes that it describes.

use std::sync::LazyLock;

use regex::Regex;

use super::files::Text;
use super::nodes::name_of;
use super::yaml::{Data, Yaml};
use super::yaml_validation::{Keys, Shape};
use super::{Kind, Project, config_keys};
use crate::model::{Error, Result};

/// A YAML file of sources, snapshots and the like.
pub(super) struct Properties {
    pub yaml: Yaml,
    pub folders: Vec<String>,
}

/// What is wrong with the YAML that describes a node.
pub(super) struct Fault {
    /// `None` where the file does not show it.
    pub kind: Option<Kind>,
    /// For a source, its own name or `source.table`.
    pub name: String,
    pub error: Error,
}

impl Project {
    /// The entries of a file, each checked as far as it is sound.
    pub(super) fn read_properties(&mut self, text: Result<Text>) -> Yaml {
        let mut yaml = match text.clone().and_then(|text| Yaml::parse_as_dbt(&text)) {
            Ok(yaml) => yaml,
            Err(error) => {
                self.note_unreadable(&text.unwrap_or_default(), error);
                return Yaml::default();
            }
        };
        for kind in Kind::ALL {
            let Some(Shape::List(Shape::Map(keys))) = config_keys::PROPERTY_FILE.shape_of(kind.plural()) else {
                continue;
            };
            let mut entries = self.named_entries(&mut yaml, kind.plural());
            for entry in &mut entries {
                let mut tables = self.named_entries(entry, "tables");
                self.check_entry(kind, "", entry, keys);
                let prefix = format!("{}.", name_of(entry));
                for table in &mut tables {
                    without_warehouse_settings(table);
                    self.check_entry(kind, &prefix, table, &config_keys::SOURCE_TABLE);
                }
                entry.set("tables", Yaml { at: entry.at.clone(), data: Data::List(tables) });
            }
            yaml.set(kind.plural(), Yaml { at: yaml.at.clone(), data: Data::List(entries) });
        }
        yaml
    }

    /// Takes the entries under a key out of their holder.
    fn named_entries(&mut self, holder: &mut Yaml, key: &str) -> Vec<Yaml> {
        let entries = holder.take(key).map(|list| list.items().to_vec()).unwrap_or_default();
        let entries = entries.into_iter().filter(|entry| !entry.is_null());
        let (named, others): (Vec<_>, Vec<_>) = entries.partition(|entry| !name_of(entry).is_empty());
        let warning = |entry: &Yaml| format!("{}: an entry of `{key}` has no `name`, and is left out", entry.at);
        self.warnings.extend(others.iter().map(warning));
        named
    }

    fn check_entry(&mut self, kind: Kind, prefix: &str, entry: &mut Yaml, keys: &Keys) {
        if let Err(error) = keys.conform(entry, &self.jinja) {
            self.faults.push(Fault { kind: Some(kind), name: format!("{prefix}{}", name_of(entry)), error });
        }
    }

    /// The file may hold the config or the masks of any node that it names, so none of them runs without it.
    fn note_unreadable(&mut self, file: &Text, error: Error) {
        static NAME: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"\bname\s*:\s*['"]?([^\s'",}]+)['"]?"#).expect("the pattern is valid"));
        for found in NAME.captures_iter(&file.text) {
            self.faults.push(Fault { kind: None, name: found[1].to_owned(), error: error.clone() });
        }
        // A snapshot that is defined there must not be passed over in silence.
        if file.text.lines().any(|line| line.starts_with("snapshots:")) && file.text.contains("relation") {
            self.add_broken(Kind::Snapshot, &[], &file.at.file.clone(), file.at.clone(), error.clone());
        }
        self.warnings.push(format!("{}; the file is left out", error.message));
    }
}

/// `dbt_external_tables` keeps its own settings under `external`, where a stage or a warehouse's format says nothing to us.
fn without_warehouse_settings(table: &mut Yaml) {
    let Some(mut external) = table.take("external") else { return };
    if external.text("location").is_some_and(|location| location.trim().starts_with('@')) {
        external.take("location");
    }
    let is_known = |format: &str| config_keys::file_formats().contains(&format.trim().to_lowercase());
    if !external.text("file_format").is_some_and(|format| is_known(format) || format.contains("{{")) {
        external.take("file_format");
    }
    table.set("external", external);
}
