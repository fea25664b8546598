//! The named selections of `selectors.yml`.

use super::Project;
use super::graph::Nodes;
use super::nodes::name_of;
use super::yaml::Yaml;
use super::yaml_validation::suggest;
use crate::model::{Error, Result};

/// How deep selectors may name one another.
const MAX_DEPTH: usize = 32;

/// Gives the nodes that a selection in the command line's syntax picks.
pub(super) type Pick<'a> = &'a dyn Fn(&str) -> Result<Nodes>;

impl Project {
    fn selectors(&self) -> Result<&[Yaml]> {
        Ok(self.selectors.as_ref().map_err(Error::clone)?.list("selectors"))
    }

    /// The name of the selector that holds where a command is given no selection.
    pub(super) fn default_selector(&self) -> Result<Option<&str>> {
        for selector in self.selectors()? {
            let mut is_default = selector.get("default").cloned().unwrap_or_default();
            self.jinja.render_value(&mut is_default)?;
            if is_default.boolean() == Some(true) {
                return Ok(Some(name_of(selector)));
            }
        }
        Ok(None)
    }

    pub(super) fn selector(&self, name: &str, pick: Pick, depth: usize) -> Result<Nodes> {
        let selectors = self.selectors()?;
        let Some(selector) = selectors.iter().find(|selector| name_of(selector) == name) else {
            let error = Error::config(format!("there is no selector `{name}`"));
            return Err(suggest(error, name, selectors.iter().map(name_of), "define it in `selectors.yml`"));
        };
        if depth > MAX_DEPTH {
            return Err(selector.at.error(format!("the selector `{name}` is defined by itself")));
        }
        let definition =
            selector.get("definition").ok_or_else(|| selector.at.error("a selector needs a `definition`"))?;
        self.definition(definition, pick, depth)
    }

    fn definition(&self, definition: &Yaml, pick: Pick, depth: usize) -> Result<Nodes> {
        let text = |value: &Yaml| {
            let mut rendered = value.clone();
            self.jinja.render_value(&mut rendered)?;
            rendered.scalar().map(str::to_owned).ok_or_else(|| value.at.error("this must be a single value"))
        };
        let each = |items: &mut dyn Iterator<Item = &Yaml>| -> Result<Vec<Nodes>> {
            items.map(|item| self.definition(item, pick, depth)).collect()
        };
        if !definition.is_map() {
            return pick(&text(definition)?);
        }
        // In a list, an item that only excludes applies to the whole.
        let is_exclusion = |item: &&Yaml| item.entries().all(|(key, _)| key == "exclude") && item.is_map();
        let items = definition.list("union").iter().chain(definition.list("intersection"));
        let excluded = items.clone().filter(is_exclusion).chain([definition]).flat_map(|item| item.list("exclude"));
        let excluded: Nodes = each(&mut excluded.into_iter())?.into_iter().flatten().collect();
        let sets = each(&mut items.filter(|item| !is_exclusion(item)))?.into_iter();
        let included = match definition.get("method").zip(definition.get("value")) {
            _ if definition.get("union").is_some() => sets.flatten().collect(),
            _ if definition.get("intersection").is_some() => sets.reduce(|a, b| &a & &b).unwrap_or_default(),
            Some((method, value)) if text(method)? == "selector" => self.selector(&text(value)?, pick, depth + 1)?,
            Some((method, value)) => pick(&with_operators(definition, &text(method)?, &text(value)?))?,
            None => match definition.entries().find(|(key, _)| *key != "exclude") {
                Some((method, value)) => pick(&format!("{method}:{}", text(value)?))?,
                None => return Err(definition.at.error("this definition selects nothing")),
            },
        };
        Ok(&included - &excluded)
    }
}

/// The command line's form of a definition by method and value.
fn with_operators(definition: &Yaml, method: &str, value: &str) -> String {
    let is_on = |key| definition.flag(key) == Some(true);
    let depth = |key| definition.text(key).unwrap_or_default();
    let up = if is_on("parents") { format!("{}+", depth("parents_depth")) } else { String::new() };
    let down = if is_on("children") { format!("+{}", depth("children_depth")) } else { String::new() };
    if is_on("childrens_parents") { format!("@{method}:{value}") } else { format!("{up}{method}:{value}{down}") }
}
