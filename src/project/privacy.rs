//! A snapshot's masks, and its `keep_history`.

use super::nodes::name_of;
use super::yaml::Yaml;
use super::{Kind, Node, Project};
use crate::model::{ColumnSpec, Input, Micros, Result, Rules, same_name};

impl Project {
    /// How long a snapshot keeps a version after its end. `None` if for ever, or if there is no such snapshot.
    pub fn keep_history(&self, name: &str) -> Result<Option<Micros>> {
        let Some(node) = self.find(&[Kind::Snapshot], name) else { return Ok(None) };
        let config = &self.sound(node)?.config;
        let Some(text) = config.text("keep_history") else { return Ok(None) };
        // This would be minutes, and someone who means months would lose their history.
        let is_ambiguous = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "m");
        match humantime::parse_duration(text) {
            Ok(duration) if !is_ambiguous && !duration.is_zero() => {
                Ok(Some(Micros::try_from(duration.as_micros()).unwrap_or(Micros::MAX)))
            }
            _ => Err(config
                .at_key("keep_history")
                .error(format!("`keep_history` cannot be `{text}`"))
                .hint("write a duration with its unit, such as `90d`, `18months` or `2y`")),
        }
    }

    /// The masked columns of a snapshot's SELECT. A mask that would do nothing, or be applied twice, is refused.
    pub(super) fn masked_columns(&self, node: &Node, rules: &Rules, input: &Input) -> Result<Vec<ColumnSpec>> {
        let upstream: Vec<_> = self.upstream(node).into_iter().map(|index| &self.nodes[index]).collect();
        let of_kinds = |kinds: &'static [Kind]| {
            upstream.iter().filter(|other| kinds.contains(&other.kind)).flat_map(|other| masked(other))
        };
        if let Some(column) = of_kinds(&[Kind::Model, Kind::Seed]).next() {
            let error = column.at_key("mask").error("a column of a model or a seed cannot have a `mask`");
            return Err(error.hint("move it to the `columns` of the source table or of the snapshot"));
        }
        let mut columns = Vec::new();
        for column in masked(node) {
            let name = name_of(column);
            if rules.meta.all().any(|meta| same_name(meta, name)) {
                return Err(column.at_key("mask").error(format!("the meta column `{name}` cannot have a `mask`")));
            }
            if matches!(input, Input::Source(_)) {
                continue;
            }
            if of_kinds(&[Kind::Source]).any(|other| same_name(name_of(other), name)) {
                let error = column.at_key("mask").error(format!("`{name}` has a `mask` here and in a source table"));
                return Err(error.hint("keep one of them"));
            }
            columns.push(ColumnSpec { name: name.to_owned(), mask: column.choice("mask"), ..ColumnSpec::default() });
        }
        Ok(columns)
    }
}

fn masked(node: &Node) -> impl Iterator<Item = &Yaml> {
    node.entry.list("columns").iter().filter(|column| column.get("mask").is_some())
}
