//! Which node a name stands for, where several have it or a model has versions.

use std::sync::Arc;

use itertools::Itertools;

use super::nodes::name_of;
use super::yaml::{Data, Yaml};
use super::{Kind, Project};
use crate::model::Result;

impl Project {
    /// Makes nodes known to `find`, `ref` and `source`. Of several with one name, the enabled one counts.
    pub(super) fn register_names(&mut self) -> Result<()> {
        let named = self.nodes.iter().filter(|node| !matches!(node.kind, Kind::Analysis | Kind::Test));
        let groups = named.map(|node| ((node.kind == Kind::Source, node.name.clone()), node.index)).into_group_map();
        groups.values().for_each(|group| self.register(&self.nodes[group[0]].name.clone(), group[0]));
        for ((_, name), group) in groups.into_iter().filter(|(_, group)| group.len() > 1) {
            let enabled = group.iter().copied().filter(|index| self.is_enabled(&self.nodes[*index])).collect_vec();
            // They were compiled before their YAML entries were laid over them.
            group.iter().for_each(|index| _ = self.nodes[*index].compiled.take());
            self.register(&name, enabled.first().copied().unwrap_or(group[0]));
            for (first, second) in enabled.into_iter().tuple_windows() {
                let [one, other] = [first, second].map(|index| &self.nodes[index]);
                let error =
                    other.at.error(format!("{other} has the same name as the {} at {}", one.kind.name(), one.at));
                // Only dbt's files are read leniently.
                if [one, other].iter().all(|node| node.at.file == self.settings.at.file) {
                    return Err(error);
                }
                [first, second].into_iter().for_each(|index| self.nodes[index].fault = Some(error.clone()));
            }
        }
        Ok(())
    }

    fn register(&mut self, name: &str, index: usize) {
        let node = &self.nodes[index];
        let names = if node.kind == Kind::Source { &mut self.jinja.sources } else { &mut self.jinja.refs };
        Arc::make_mut(names).insert(name.to_owned(), node.handle.clone());
        self.by_name.insert((node.kind, name.to_owned()), index);
    }

    /// Has `ref` find each version of a model, and gives the entry of each under the name of its file.
    pub(super) fn register_versions(&mut self, entry: &Yaml) -> Vec<Yaml> {
        let name = name_of(entry);
        let versions =
            entry.list("versions").iter().filter_map(|version| Some((version.text("v")?, version))).collect_vec();
        let numbers = versions.iter().map(|(number, _)| *number);
        let latest =
            entry.text("latest_version").or_else(|| numbers.max_by(|a, b| alphanumeric_sort::compare_str(a, b)));
        let model = |project: &Self, name: &str| project.find(&[Kind::Model], name).map(|node| node.index);
        let unsuffixed = model(self, name);
        let mut entries = Vec::new();
        for (number, version) in versions {
            let versioned = format!("{name}_v{number}");
            let is_latest = Some(number) == latest;
            let found = model(self, version.text("defined_in").unwrap_or(&versioned));
            let Some(index) = found.or(unsuffixed.filter(|_| is_latest)) else {
                self.warnings.push(format!("{}: no file defines `{versioned}`", version.at));
                continue;
            };
            for name in [Some(versioned.as_str()), is_latest.then_some(name)].into_iter().flatten() {
                let handle = self.nodes[index].handle.clone();
                Arc::make_mut(&mut self.jinja.refs).insert(name.to_owned(), handle);
            }
            entries.push(entry_of_version(entry, version, &self.nodes[index].name));
        }
        entries
    }
}

/// A version has the model's columns, unless its own list leaves them out.
fn entry_of_version(model: &Yaml, version: &Yaml, name: &str) -> Yaml {
    let (own, rules): (Vec<_>, Vec<_>) = version.list("columns").iter().partition(|column| !name_of(column).is_empty());
    let is_inherited = |column: &&Yaml| {
        let is_in = |rule: &Yaml, key| rule.strings(key).iter().any(|listed| listed == name_of(column));
        let takes_all = |rule: &Yaml| rule.text("include").is_some_and(|word| ["all", "*"].contains(&word));
        let is_included =
            rules.iter().all(|rule| (takes_all(rule) || is_in(rule, "include")) && !is_in(rule, "exclude"));
        is_included && own.iter().all(|other| name_of(other) != name_of(column))
    };
    let columns = model.list("columns").iter().filter(is_inherited).chain(own.iter().copied()).cloned().collect();
    let mut entry = model.clone();
    entry.overlay(version);
    entry.set("columns", Yaml { at: version.at.clone(), data: Data::List(columns) });
    entry.set("name", Yaml { at: version.at.clone(), data: Data::Quoted(name.to_owned()) });
    entry
}
